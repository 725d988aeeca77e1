"""Gives each integer activation its scale and zero point."""

from dataclasses import replace

from tflite_quantizer.planning import scales
from tflite_quantizer.planning.draft import Draft
from tflite_quantizer.planning.fragile import starved_inputs
from tflite_quantizer.planning.interface import check_interface
from tflite_quantizer.recipe.rule import Activations
from tflite_quantizer.utils.graph.ir import Port, Tensor
from tflite_quantizer.utils.graph.links import find_links


def solve_scales(draft: Draft) -> Draft:
    plan, bounds = draft.plan, draft.bounds
    if not (bounds.seen and (plan.interface or plan.is_static)):
        unused = "the ties were not used: only static recipes quantize activations"
        return draft.warned(unused) if draft.request.tie else draft
    interface: dict[Tensor | Port, Activations] = {}
    for (index, side, position), activations in plan.interface.items():
        graph = plan.model.subgraphs[index]
        interface[graph.inputs[position] if side == "INPUT" else (graph, position)] = activations
    check_interface(interface, bounds)
    links = find_links(plan.model, draft.request.tie)
    grids = {plan.model.subgraphs[i].inputs[at]: grid for (i, _, at), grid in plan.grids.items()}
    guards = draft.generator.guards(is_static=True)
    formats = scales.solve(plan.decisions, bounds, interface, grids, links, guards)
    return replace(draft, formats=formats).warned(*starved_inputs(plan, bounds))
