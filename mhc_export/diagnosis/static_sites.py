"""Reads and ablates static blocks and fusions, whether hooks or a graph's taps find them."""

from torch import Tensor

from mhc_export.diagnosis.readings import Change, Names, Reader, Reading
from mhc_export.nn.static import GatedFusion, StaticMix


class StaticSites:
    """The static sites of one forward pass. Each method returns what the model goes on with."""

    def __init__(self, read: Reader | None, change: Change, names: Names) -> None:
        self._read, self._change, self._names = read, change, names
        self._fusing: Reading | None = None

    def block(self, path: str, matrix: Tensor | None, streams: Tensor) -> Tensor:
        """Takes the output of a StaticMix."""
        name = self._names.next(path)
        if self._read:
            self._read(Reading(name, StaticMix.__name__, streams, comb=matrix))
        return self._change.streams(name, streams)

    def fusion(self, path: str, streams: Tensor) -> Tensor:
        """Takes the input of a GatedFusion, which is read once its gate is known too."""
        self._fusing = Reading(self._names.next(path), GatedFusion.__name__, streams)
        return self._change.streams(self._fusing.name, streams)

    def fusion_gate(self, weights: Tensor) -> Tensor:
        """Takes the gate of the fusion that is under way."""
        if self._read and self._fusing:
            self._read(self._fusing._replace(pre=weights))
        self._fusing = None
        return weights
