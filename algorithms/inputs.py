"""What is known about the values that a weight multiplies."""

from dataclasses import dataclass, replace

from tflite_quantizer.algorithms.grid import Floats, UniformQuantParams


@dataclass(frozen=True)
class Inputs:
    """`mean` and `importance` (the mean square) have an entry for each column of the weight. They
    have one row, or in a grouped convolution one for each row of the weight.

    `hessian` is the mean of x x^T, with shape [groups, columns, columns]. GPTQ rounds to `grid`, if
    the rows are pieces of longer ones that have theirs already.
    """

    mean: Floats
    importance: Floats
    hessian: Floats | None = None
    grid: UniformQuantParams | None = None

    def of_rows(self, rows: slice) -> "Inputs":
        if len(self.mean) == 1:
            return self
        return replace(self, mean=self.mean[rows], importance=self.importance[rows])
