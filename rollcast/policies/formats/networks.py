"""Networks from observations to actions, or to their scores, and ONNX files as such."""

import contextlib
import importlib.util
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollcast import usercode
from rollcast.data.agents import each_array
from rollcast.data.arrays import as_array
from rollcast.data.layout import Layout
from rollcast.data.records import Array
from rollcast.errors import InputError, brief
from rollcast.policies.interface import Context
from rollcast.policies.sampling import choose

ONNX_TYPES = {"float": "float32", "double": "float64"}


VALUE_WORDS = {"value", "values", "critic", "vf", "v", "baseline"}
OTHER_WORDS = {"q", "action", "actions", "actor", "policy", "attn", "attention", "proj"}


def names_a_value(name: str) -> bool:
    """Whether an output or a layer is named as a critic's. Q-values are no such thing: they choose the action."""
    words = set(re.findall("[a-z]+", name.lower()))
    return bool(words & VALUE_WORDS) and not words & OTHER_WORDS


def noise(layout: Layout, scales: Array) -> Array:
    """Made-up observations: one row for each scale."""
    batch, rng = layout.blank(len(scales)), np.random.default_rng(0)
    for column in layout.columns(batch):
        if column.dtype.kind == "f":
            column[:] = (rng.standard_normal(column.shape).T * scales).T
        elif column.dtype == np.uint8 and column.ndim > 2:
            column[:] = rng.integers(0, 256, column.shape)
    return batch


class NetworkPolicy(ABC):
    """The action is the first output that is no value. For Discrete(n), it may be n scores such as logits."""

    respects_active = True
    fixed_rows: int | None = None  # where the network was exported for one batch size
    can_sample = False  # whether it gives something to sample from, other than scores

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], deterministic: bool, rescale: bool | None
    ) -> None:
        self._space, self.deterministic, self._rescale = action_space, deterministic, rescale
        self.warnings: list[str] = []
        layout = Layout(observation_space)
        try:
            outputs = self._first_outputs(layout)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The network does not take observations of {observation_space}. Is it a policy for another "
                f"environment? {brief(error)}"
            ) from None
        size = int(action_space.n) if isinstance(action_space, spaces.Discrete) else 0
        self._scores = outputs.dtype.kind == "f" and outputs.shape[1:] == (size,)
        if self._scores and self._is_softmax_over_rows(layout):
            raise InputError(
                "The network takes its softmax over the first axis, which here is the batch. Take it over the last, "
                "with dim=-1, or call the network from a function of one observation."
            )
        if not (deterministic or self._scores or self.can_sample):
            raise InputError(
                "This network gives actions, not logits, so there is nothing to sample from. Drop --stochastic."
            )
        self._gives_probabilities = not deterministic and self._scores and self._sums_to_one(layout, outputs)
        is_bounded = isinstance(action_space, spaces.Box) and action_space.is_bounded()
        if rescale and not is_bounded:
            raise InputError(f"rescale needs a Box of actions with finite bounds, not {action_space}. Drop it.")
        if rescale is None and is_bounded:
            self._refuse_if_squashed(layout)

    def _first_outputs(self, layout: Layout) -> Array:
        """A network that fails on two rows may keep its memory for a batch of one."""
        try:
            return self._in_fixed_batches(self.try_forward, layout.tree(layout.blank(2)), 2)
        except Exception as error:
            if self.fixed_rows or isinstance(error, InputError):
                raise
        self.fixed_rows = 1
        return self._in_fixed_batches(self.try_forward, layout.tree(layout.blank(2)), 2)

    @abstractmethod
    def forward(self, observations: object) -> Any: ...

    def try_forward(self, observations: object) -> Array:
        """`forward`, for the checks that are made before any episode."""
        return as_array(self.forward(observations))

    @abstractmethod
    def ends_in_tanh(self, observations: object) -> bool:
        """Whether the network's structure shows it."""

    def _in_fixed_batches(self, forward: Callable[[Any], Any], observations: object, rows: int) -> Array:
        if not (size := self.fixed_rows) or size == rows:
            return as_array(forward(observations))
        batches = np.arange(-(-rows // size) * size).reshape(-1, size) % rows
        inputs = (each_array(operator.itemgetter(batch), observations) for batch in batches)
        return np.concatenate([as_array(forward(each)) for each in inputs])[:rows]

    def _outputs_for_noise(self, layout: Layout, scales: Array) -> Array:
        """The finite outputs for made-up observations, one row for each scale. Empty if the network refuses them."""
        batch = noise(layout, scales)
        try:
            outputs = self._in_fixed_batches(self.try_forward, layout.tree(batch), len(scales))
        except Exception:
            return np.empty((0, 0))
        return np.asarray(outputs[np.isfinite(outputs.reshape(len(outputs), -1)).all(axis=1)])

    def _sums_to_one(self, layout: Layout, blank_outputs: Array) -> bool:
        rows = [*blank_outputs, *self._outputs_for_noise(layout, np.array([0.1, 0.3, 1, 3]))]
        return all(row.min() >= 0 and abs(row.sum() - 1) < 0.01 for row in rows)

    def _is_softmax_over_rows(self, layout: Layout) -> bool:
        """With two sizes of batch, since n equal probabilities also sum to one over n rows."""
        batches = [self._outputs_for_noise(layout, np.ones(rows)) for rows in (3, 4)]
        probabilities = [each if each.min(initial=0) >= 0 else np.exp(each.clip(max=0)) for each in batches]
        return all(each.size and np.allclose(each.sum(axis=0), 1, 1e-4) for each in probabilities)

    def _refuse_if_squashed(self, layout: Layout) -> None:
        space: Any = self._space
        if np.allclose(space.low, -1) and np.allclose(space.high, 1):
            return
        outputs = self._outputs_for_noise(layout, np.array([1, 10, 1e2, 1e2, 1e3, 1e3, 1e4, 1e4]))
        reach = np.abs(outputs).max(initial=0)
        may_be_sigmoid = outputs.min(initial=0) >= 0
        squashed = 0.999 < reach <= 1 and not (may_be_sigmoid and space.low.min() >= 0 and space.high.max() <= 1)
        with contextlib.suppress(Exception):  # not every network can be looked into
            squashed = squashed or (reach <= 1 and self.ends_in_tanh(layout.tree(layout.blank(self.fixed_rows or 2))))
        if squashed:
            raise InputError(
                f"The network's output is squashed to [-1, 1], as by tanh, but the actions' bounds are "
                f"{space.low.min():g} to {space.high.max():g}. If it was trained with rescaled actions, as SAC and TD3 "
                "are, give --policy-arg rescale=true. To play it as it is, give --policy-arg rescale=false."
            )

    def outputs(self, observations: object, context: Context) -> Array:
        return self._in_fixed_batches(self.forward, observations, len(context.active))

    def act(self, observations: object, context: Context) -> Array:
        outputs, space = self.outputs(observations, context), self._space
        if self._scores and isinstance(space, spaces.Discrete):
            if self.deterministic:
                return np.asarray(outputs.argmax(axis=1) + space.start)
            with np.errstate(divide="ignore"):
                return np.asarray(
                    choose(np.log(outputs) if self._gives_probabilities else outputs, context) + space.start
                )
        if isinstance(space, spaces.Box) and self._rescale and outputs.size == len(outputs) * space.low.size:
            outputs = space.low + 0.5 * (outputs.reshape(-1, *space.shape) + 1) * (space.high - space.low)
        if isinstance(space, spaces.Box) and outputs.shape[1:] == space.shape:
            return outputs.clip(space.low, space.high)
        return outputs


class OnnxPolicy(NetworkPolicy):
    """Plays an ONNX model."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        files: list[tuple[str, bytes]],
        deterministic: bool,
        device: str,
        rescale: bool | None = None,
    ) -> None:
        runtime = usercode.require("onnxruntime", "An .onnx policy")
        options, providers = runtime.SessionOptions(), ["CPUExecutionProvider"]
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        if device != "cpu":
            if "CUDAExecutionProvider" not in runtime.get_available_providers():
                raise InputError("This ONNX Runtime cannot use a GPU. Install onnxruntime-gpu in its place.")
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": int(device.partition(":")[2] or 0)}))  # type: ignore[arg-type]
        (name, self._model), *self._data = files
        for file, content in self._data:
            options.add_external_initializers_from_files_in_memory([file], [content], [len(content)])
        try:
            self._session = runtime.InferenceSession(self._model, options, providers=providers)
        except Exception as error:
            raise InputError(f"{name} is cut off, or is not an ONNX model. Export it again. {brief(error)}") from None
        types = {each.name: each.type.removeprefix("tensor(").rstrip(")") for each in self._session.get_inputs()}
        self._types = {name: ONNX_TYPES.get(kind, kind) for name, kind in types.items()}
        outputs = [each.name for each in self._session.get_outputs()]
        self._output = next((place for place, name in enumerate(outputs) if not names_a_value(name)), 0)
        rows = self._session.get_inputs()[0].shape[0]
        self.fixed_rows = rows if isinstance(rows, int) else None
        super().__init__(observation_space, action_space, deterministic, rescale)

    def forward(self, observations: Any) -> Array:
        if not isinstance(observations, Mapping):
            observations = dict(
                zip(self._types, observations if isinstance(observations, tuple) else [observations], strict=False)
            )
        inputs = {name: observations[name].astype(kind, copy=False) for name, kind in self._types.items()}
        return np.asarray(self._session.run(None, inputs)[self._output])

    def ends_in_tanh(self, observations: object) -> bool:
        if importlib.util.find_spec("onnx") is None:
            return False
        graph = importlib.import_module("onnx").load_model_from_string(self._model).graph
        makers = {output: node for node in graph.node for output in node.output}
        name = graph.output[self._output].name
        while name in makers and makers[name].op_type in ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Cast"):
            name = makers[name].input[0]
        return name in makers and bool(makers[name].op_type == "Tanh")
