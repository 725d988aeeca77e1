"""The key of the recipes `int4` and `int8`. Before planning, `quantizer/best.py` replaces a rule
that has it by the rules that suit the model and the target. Anywhere else it is GPTQ."""

from dataclasses import replace

from tflite_quantizer.algorithms.methods.gptq import GPTQ
from tflite_quantizer.algorithms.registry import BEST, register

register(replace(GPTQ, key=BEST))
