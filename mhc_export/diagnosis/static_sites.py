"""Reads and ablates static blocks and fusions, whether hooks or a graph's taps find them."""

from torch import Tensor

from mhc_export.diagnosis.readings import Change, Names, Reader, SiteReading
from mhc_export.nn.static import GatedFusion, StaticMix


class StaticSites:
    """The static sites of one forward pass. Each method returns what the model goes on with."""

    def __init__(self, read: Reader | None, change: Change, names: Names) -> None:
        self._read, self._change, self._names = read, change, names
        self._fusing: SiteReading | None = None

    def block(self, path: str, matrix: Tensor | None, streams: Tensor) -> Tensor:
        """Read and ablate the output of a StaticMix."""
        name = self._names.next(path)
        if self._read:
            self._read(SiteReading(name, StaticMix.__name__, streams, comb=matrix))
        return self._change.streams(name, streams)

    def fusion(self, path: str, streams: Tensor) -> Tensor:
        """Ablate the input of a GatedFusion. It is read later, once its gate is known too."""
        self._fusing = SiteReading(self._names.next(path), GatedFusion.__name__, streams)
        return self._change.streams(self._fusing.name, streams)

    def fusion_gate(self, weights: Tensor) -> Tensor:
        """Read the fusion that is under way, now that its gate is known."""
        if self._read and self._fusing:
            self._read(self._fusing._replace(pre=weights))
        self._fusing = None
        return weights
