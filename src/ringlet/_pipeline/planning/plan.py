"""Which machine holds which units, and why."""

from ringlet._text import printable
from ringlet._wire import Count, Packed


class Assignment(Packed, frozen=True):
    """One machine's part. In data parallelism that is the whole model, and for a spare it is nothing."""

    member: str
    name: str
    device: str
    #: The units that it runs in one go. If the model is tied, the last stage also holds unit 0.
    start: Count
    stop: Count
    embeds: bool
    #: The same in words, and as the numbers of layers.
    holds: str
    first_layer: Count
    layer_count: Count
    #: The bytes that its process is expected to reach, and may use.
    memory: Count
    limit: Count
    #: How many of its first units keep only their input, and run again for the backward pass.
    recompute: Count
    #: What a micro-batch is expected to take on it.
    seconds: float
    #: The fast paths that it takes, in words.
    paths: str = ""
    #: How many of its first units leave their frozen weights in the files, and the seconds that this adds.
    streamed: Count = 0
    streaming_seconds: float = 0.0

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.first_layer + self.layer_count)

    @property
    def savings(self) -> str:
        """What it does to fit, in words."""
        count = min(self.recompute - (self.start == 0), self.layer_count)
        words = "" if count < 1 else ", recomputed" if count == self.layer_count else f", {count} recomputed"
        if self.streamed:
            count = min(self.streamed - (self.start == 0), self.layer_count)
            which = "all " if self.streamed == self.stop - self.start else f"{count or 'embedding'} "
            words += f", {which}streamed ({self.streaming_seconds / (self.seconds or 1):.0%} of the time)"
        return words

    @property
    def units(self) -> list[int]:
        return [0] * self.embeds + list(range(self.start, self.stop))


class Plan(Packed, frozen=True):
    """`str(plan)` is a table for people."""

    #: "data" or "pipeline".
    split: str
    reason: str
    #: In the order of the pipeline, with spares last.
    stages: tuple[Assignment, ...]
    #: What a step is expected to take.
    seconds: float
    #: In a usual step.
    micro_batches: Count = 1
    #: The tokens that examples are packed up to. With 0 the program's micro-batches are run as they are.
    capacity: Count = 0
    #: In a usual step, if that is known.
    tokens: Count = 0
    #: Seconds between two saves of this machine's layers. 0 if it has no checkpoint folder.
    saves_every: Count = 0
    #: The part of `seconds` in which the busiest member computes.
    computing_seconds: float = 0.0

    @property
    def working(self) -> tuple[Assignment, ...]:
        return tuple(stage for stage in self.stages if stage.units)

    def stage_of(self, member: str) -> Assignment | None:
        return next((stage for stage in self.stages if stage.member == member), None)

    def units_of(self, member: str) -> list[int]:
        return stage.units if (stage := self.stage_of(member)) else []

    def streamed_of(self, member: str) -> range:
        return range(s.start, s.start + s.streamed) if (s := self.stage_of(member)) else range(0)

    def __str__(self) -> str:
        rows = [
            (
                printable(stage.name),
                printable(stage.device),
                printable(stage.holds) + stage.savings,
                f"{size_in_words(stage.memory)} of {size_in_words(stage.limit)}",
                printable(stage.paths),
            )
            for stage in self.stages
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        packed = f" A micro-batch has up to {self.capacity:,} tokens." if self.capacity else ""
        saved = f" Each machine saves its layers every {self.saves_every} s." if self.saves_every else ""
        speed = f" Expect about {self.tokens / self.seconds:,.0f} tokens a second." if self.tokens else ""
        return "\n".join([printable(self.reason, 1000) + packed + speed + saved, *lines])


def in_flight(later_stages: int, micro_batches: int) -> int:
    """The micro-batches that a stage has forwarded before its first backward pass.

    Plain 1F1B has one for each later stage, and then waits for the link. The second hides that wait.
    """
    return min(2 * later_stages + 1, micro_batches)


def size_in_words(nbytes: float) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{max(nbytes / 1e6, 0.1):.{int(nbytes < 1e7)}f} MB"
