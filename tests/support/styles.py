"""Parallel styles from outside the package, written with its public names alone."""

from torch.nn import functional

from backendmap.parallel import ParallelStyle, register_style


@register_style("embedding_by_width")
class EmbeddingByWidth(ParallelStyle):
    kind, shard_dim = "embedding", 1

    def forward(self, x):
        return self.gather_from_region(functional.embedding(x, self.weight))


@register_style("sliced_row")
class SlicedRow(ParallelStyle):
    shard_dim = 1

    def __init__(self):
        super().__init__()
        self.columns = slice(self.local_range.start, self.local_range.stop)

    def forward(self, x):
        x = self.copy_to_region(x)[..., self.columns]
        total = self.reduce_from_region(functional.linear(x, self.weight))
        return total if self.bias is None else total + self.bias

    @classmethod
    def traffic(cls, shape):
        return 2 * shape[0], 2 * shape[1]


@register_style("forgetful_row")
class ForgetfulRow(ParallelStyle):
    """Wrong: it never sums the ranks' products."""

    shard_dim = 1

    def forward(self, x):
        return functional.linear(self.scatter_to_region(x), self.weight, self.bias)
