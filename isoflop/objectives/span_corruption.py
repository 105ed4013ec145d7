"""T5's span corruption (Raffel et al. 2020)."""

import dataclasses

from isoflop.objectives.denoising import Denoising
from isoflop.objectives.patterns import Pattern, Spans


@dataclasses.dataclass(frozen=True)
class SpanCorruption(Denoising):
    """Cuts spans out of the text, and has a decoder write them.

    text     the cook salted the soup and served it cold
    inputs   the cook <0> soup <1> it cold [EOS]
    targets  <0> salted the <1> and served [EOS]
    """

    metric_prefix = "span"

    pattern: Pattern = Spans()


T5S_SPAN_CORRUPTION = SpanCorruption(pattern=Spans(anywhere=False))
