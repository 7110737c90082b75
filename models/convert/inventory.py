"""Finds every layer of a model that is to be converted, at any depth, and tries the blocks that hold them."""

from collections.abc import Iterable, Iterator

import keras

from bayesian_layers.models.convert.dry_run import DryRun, NotConvertible
from bayesian_layers.models.convert.graph import steps
from bayesian_layers.models.convert.layer_state import children, has_graph, is_block


class Inventory:
    """The layers of `model`, through nested models and blocks.

    Attributes:
        layers: each layer, once, holders first.
    """

    def __init__(self, model: keras.Model) -> None:
        self.layers: list[keras.Layer] = []
        self._paths: dict[int, str] = {}
        self._blocks: dict[int, list[keras.Layer]] = {}  # The tried blocks around a layer, outermost first.
        self._tied: set[int] = set()
        self._dry_runs: dict[int, DryRun | NotConvertible] = {}
        if has_graph(model):
            self._add_graph(model, "", [])
        else:
            self._add(model, model.name, [])
            self._add_children(model, "", [model])

    def _add(self, layer: keras.Layer, path: str, blocks: list[keras.Layer]) -> bool:
        """Whether the layer is new."""
        if id(layer) in self._paths:
            if (known := self._blocks[id(layer)]) != blocks:
                self._tied |= {id(block) for block in known + blocks}
            return False
        self._paths[id(layer)], self._blocks[id(layer)] = path, blocks
        self.layers.append(layer)
        return True

    def _add_graph(self, model: keras.Model, prefix: str, blocks: list[keras.Layer]) -> None:
        for path, step in steps(model, prefix):
            if isinstance(step, keras.Layer) and self._add(step, path, blocks) and is_block(step):
                self._add_children(step, f"{path}/", [*blocks, step])

    def _add_children(self, holder: keras.Layer, prefix: str, blocks: list[keras.Layer]) -> None:
        for _, child in children(holder):
            path = prefix + child.name
            if self._add(child, path, blocks) and has_graph(child):
                self._add_graph(child, f"{path}/", blocks)
            elif self._paths[id(child)] == path and is_block(child):
                self._add_children(child, f"{path}/", blocks)

    def path(self, layer: keras.Layer) -> str:
        """Such as `base/encoder/query`."""
        return self._paths[id(layer)]

    def is_in_block(self, layer: keras.Layer) -> bool:
        return bool(self._blocks[id(layer)])

    def named(self, names: Iterable[str]) -> set[int]:
        """The `id`s of the layers whose paths hold one of these names."""
        chosen = set()
        for name in names:
            found = {key for key, path in self._paths.items() if f"/{name}/" in f"/{path}/"}
            if not found:
                known = ", ".join(self.path(layer) for layer in self.layers if hasattr(layer, "kernel"))
                raise ValueError(
                    f"Expected names of the model's layers, such as {known[-200:]}; got {name!r}."
                )
            chosen |= found
        return chosen

    def dry_run(self, block: keras.Layer) -> DryRun:
        """The dry run of a block, made when first needed. Raises `NotConvertible` if there is none."""
        if id(block) in self._tied:
            raise NotConvertible(f"{type(block).__name__} shares layers with the rest of the model")
        if id(block) not in self._dry_runs:
            try:
                self._dry_runs[id(block)] = DryRun(block)
            except NotConvertible as error:
                self._dry_runs[id(block)] = error
        if isinstance(found := self._dry_runs[id(block)], NotConvertible):
            raise found
        return found

    def obstacle(self, layer: keras.Layer) -> str | None:
        """Why the blocks around `layer` do not let it be exchanged, if they do not."""
        try:
            reasons: Iterator[str | None] = (self.dry_run(b).obstacle(layer) for b in self._blocks[id(layer)])
            return next(filter(None, reasons), None)
        except NotConvertible as error:
            return str(error)

    def opened(self, step: keras.Operation, place: int | None) -> list[keras.Operation]:
        """A block's layers in the order of their calls, up to its output at `place`. Other steps stay.

        The block itself comes last if its own code gives that output.
        """
        try:
            layers, gives_output = self.dry_run(step).layers_called(place) if is_block(step) else ([], False)
        except NotConvertible:
            return [step]
        return layers if gives_output else [*layers, step]
