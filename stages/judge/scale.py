"""A run's metric in words: points out of 100, or a user's own units."""

from dataclasses import dataclass

from infoprune.runs.records import Result, Run


@dataclass(frozen=True)
class Scale:
    name: str
    in_points: bool
    sign: int  # Turns a change of the metric into a gain, and back.
    start: float  # On validation.
    in_percent: bool = False

    @classmethod
    def of(cls, run: Run, start: Result) -> "Scale":
        return cls(run.metric, run.in_points, -1 if run.lower_is_better else 1, start.val, run.in_percent)

    @property
    def default_limit(self) -> float:
        return 1.0 if self.in_points or self.in_percent else abs(self.start) / 100

    @property
    def title(self) -> str:
        """With a capital, unless its own spelling has some, as mAP does."""
        return self.name[0].upper() + self.name[1:] if self.name.split()[0].islower() else self.name

    def value(self, value: float) -> str:
        return metric_figure(value, self.in_points)

    def between(self, before: float, after: float) -> str:
        return self.with_unit(self.change(100 * (after / before - 1) if self.in_percent else after - before))

    def change(self, change: float) -> str:
        return format(change, "+z.2f" if self.in_points or self.in_percent else "+z.3g")

    def span(self, ends: tuple[float, float]) -> str:
        return " to ".join(map(self.change, ends))

    def with_unit(self, figure: str) -> str:
        return (
            f"{figure} {'point' if figure == '1' else 'points'}"
            if self.in_points
            else figure + "%" * self.in_percent
        )

    def amount(self, amount: float) -> str:
        return self.with_unit(f"{round(amount, 2):g}" if self.in_points else f"{amount:.3g}")


def metric_figure(value: float, in_points: bool) -> str:
    return format(value, ".2f" if in_points else ".5g")
