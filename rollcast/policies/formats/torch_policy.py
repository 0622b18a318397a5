"""PyTorch modules, exports and TorchScript files as policies."""

import io
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from rollcast import usercode
from rollcast.data.agents import each_array
from rollcast.data.arrays import as_array, is_tensor
from rollcast.data.layout import Layout
from rollcast.data.records import Array
from rollcast.errors import InputError, brief
from rollcast.policies.copying import Copier, is_script, state_digest
from rollcast.policies.formats.loaders import TorchFile
from rollcast.policies.formats.networks import NetworkPolicy, names_a_value, noise
from rollcast.policies.function import EpisodeFunctions
from rollcast.policies.interface import Context, CopiedForEpisodes
from rollcast.policies.kinds import METHODS
from rollcast.policies.sampling import is_distribution, pick, uniform
from rollcast.policies.weights import load_module
from rollcast.private.libraries import lacks_forward
from rollcast.standalone.generators import process_generators
from rollcast.standalone.global_generators import preserved

MEMORY_CALLS = 16
DRAWS = 30  # a method that samples gives the same unlikely action so often once in a billion
OTHER_METHOD = "The module is played through forward(), not {name}(). To play that, give the method: module.{name}."
OTHER_ACTIONS = (
    "The module's {name}() gives other actions than its forward(). Say which to play: give the method, as "
    "module.{name}, or for forward() give torch.nn.Sequential(module). For a file, do so in a function for --loader."
)
VALUE_OR_ACTION = (
    "The module returns a tensor and then a distribution, and the tensor may be an action or a value. Wrap it in a "
    "module that returns only the action, or only the distribution."
)
RESHAPING = ("View", "Squeeze", "Unsqueeze", "Reshape", "Clone", "ToCopy", "Alias")


def torch_device(device: str) -> str:
    torch = usercode.require("torch", "A PyTorch policy")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"PyTorch cannot use the device {device!r} here ({error}). Use cpu, or a build with CUDA."
        ) from None
    return device


class TorchPolicy(NetworkPolicy, CopiedForEpisodes):
    """A module that remembers earlier calls in its attributes is called row by row, with a copy for each episode."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        module: Any,
        deterministic: bool,
        device: str,
        rescale: bool | None = None,
        kind: TorchFile = "export",
    ) -> None:
        self._torch = usercode.require("torch", "A PyTorch policy")
        self._device = torch_device(device)
        if isinstance(module, bytes):
            self.module = self._load_export(module) if kind == "export" else self._load_saved(module, kind)
        else:
            original = usercode.resolve(module)
            self.module = Copier(original, largest_array=math.inf, share_tensors=False).copy().to(device).eval()
        if lacks_forward(self.module):
            raise InputError("The file's module has no forward(). Give --loader a function that returns its method.")
        self.users_code = None if isinstance(module, bytes) and kind == "export" else self.module
        self._float = next((each.dtype for each in self.module.parameters()), self._torch.float32)
        self._copier = Copier(self.module) if self.users_code is not None else None
        self._changes_itself = is_script(self.module)  # its attributes cannot be seen from outside
        self._place: int | None = None  # of the action among several outputs, once that is known
        super().__init__(observation_space, action_space, deterministic, rescale)
        is_recurrent = self._changes_itself and self._remembers(Layout(observation_space))
        self._copies = EpisodeFunctions(self.module) if is_recurrent else None
        self.warnings += self._copies.warnings if self._copies else []
        for name in ("act", *METHODS):
            if hasattr(self.module, name):
                self._check_other_method(name, Layout(observation_space))

    def _check_other_method(self, name: str, layout: Layout) -> None:
        """Refuses a module whose own method for acting, such as `predict`, surely disagrees with `forward`."""
        context, batch = Context(1), noise(layout, np.ones(MEMORY_CALLS))
        context.active[:] = context.first[:] = True
        agreed = 0
        for row in range(MEMORY_CALLS if self.deterministic else 0):
            observations = layout.tree(batch[row : row + 1].copy())
            try:
                with self._torch.no_grad(), preserved(process_generators().values()):
                    played = self.act(observations, context).ravel()
                    calls = (self._call_other_method(name, observations, layout) for _ in range(DRAWS))
                    own, *others = next(calls)
                    fitting = (each for each in (own, *others) if each.shape == played.shape)
                    if any(np.allclose(each, played, 1e-3, 1e-5) for each in fitting):
                        agreed += 1
                        continue
                    is_fixed = all(np.array_equal(own, each[0]) for each in calls)
            except Exception:  # it is not meant to be called in this way
                break
            if is_fixed and own.shape == played.shape and (own.dtype.kind == "f") == (played.dtype.kind == "f"):
                raise InputError(OTHER_ACTIONS.format(name=name))
        if agreed < MEMORY_CALLS:
            self.warnings.append(OTHER_METHOD.format(name=name))

    def _call_other_method(self, name: str, observations: object, layout: Layout) -> list[Array]:
        """Gives its numbers. It takes a batch of tensors as `forward` does, or the environment's own observation."""
        try:
            output = getattr(self._new_module(), name)(self._tensors(observations))
        except Exception:
            output = getattr(self._new_module(), name)(layout.row(observations, 0))
        arrays = map(as_array, output if isinstance(output, tuple) else [output])
        return [each.ravel() for each in arrays if each.dtype.kind in "biuf"]

    def _action_output(self, outputs: object) -> Any:
        found = _as_list(outputs)[self._place or 0]
        return found.float() if getattr(found, "is_floating_point", bool)() else found

    def _try(self, module: Any, observations: Any) -> Any:
        with self._torch.no_grad(), preserved(process_generators().values()):
            return module(self._tensors(observations))

    def _new_module(self) -> Any:
        return self._copier.copy() if self._copier else self.module

    def _outputs_of_critics(self, outputs: list[Any], observations: object) -> list[int]:
        """The places of those with one number a row that change when the layers that are named as critics do."""
        module = self._new_module()
        weights = [(each, each.detach().clone()) for name, each in module.named_parameters() if names_a_value(name)]
        for weight, _ in weights:
            weight.data += 1
        try:
            changed = _as_list(self._try(module, observations))
        finally:
            for weight, saved in weights:
                weight.data.copy_(saved)
        single = [n for n, each in enumerate(outputs) if is_tensor(each) and each.shape[1:].numel() == 1]
        return [n for n in single if not self._torch.equal(outputs[n], changed[n])] if weights else []

    def _find_action_place(self, returned: object, observations: object) -> int:
        """The first output that is not known to be a value."""
        outputs = _as_list(returned)
        names = returned if isinstance(returned, Mapping) else getattr(returned, "_fields", ())
        if named := [n for n, name in enumerate(names) if name in ("action", "actions")]:
            return named[0]
        values = [n for n, name in enumerate(names) if names_a_value(str(name))]
        values += self._outputs_of_critics(outputs, observations)
        places = [n for n in range(len(outputs)) if n not in values]
        place, *later = places or [0]
        first = outputs[place]
        distribution = next((n for n in later if is_distribution(outputs[n])), None)
        if distribution is None or not getattr(first, "is_floating_point", bool)():
            return place
        mode = pick(outputs[distribution], None)
        if first.numel() != mode.numel() or not mode.is_floating_point():
            return distribution
        if first.numel() == len(first) and not self._torch.equal(first.ravel(), mode.ravel()):
            raise InputError(VALUE_OR_ACTION)
        return place

    def _load_export(self, content: bytes) -> Any:
        from torch.export.passes import move_to_device_pass

        logging.getLogger("torch.export").setLevel(logging.ERROR)  # it logs a traceback before it raises
        try:
            program = move_to_device_pass(self._torch.export.load(io.BytesIO(content)), self._device)
        except Exception as error:
            raise InputError(f"The .pt2 file is cut off, or is not from torch.export.save. {brief(error)}") from None
        first = next(node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
        rows = first.meta["val"].shape[0]
        self.fixed_rows = rows if isinstance(rows, int) else None
        return program.module()

    def _load_saved(self, content: bytes, kind: TorchFile) -> Any:
        try:
            if kind == "script":
                return self._torch.jit.load(io.BytesIO(content), self._device).eval()
            return self._torch.load(io.BytesIO(content), self._device, weights_only=False).eval()
        except Exception as error:
            raise InputError(
                f"The file holds no PyTorch module that can be loaded here ({brief(error)}). "
                "Load it in a Python file, beside its class, and give --policy file.py:name."
            ) from None

    def carry_state(self) -> None:
        if self._copies:
            self._copies.carries_state = True

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        load_module(self.module, weights)  # in place, so the episodes' copies get them too

    def _tensors(self, observations: object) -> Any:
        def tensor(array: Array) -> Any:
            return self._torch.as_tensor(array, dtype=self._float if array.dtype.kind == "f" else None).to(self._device)

        return each_array(tensor, observations)

    def forward(self, observations: object) -> Any:
        with self._torch.inference_mode():
            return self._action_output(self.module(self._tensors(observations)))

    def try_forward(self, observations: object) -> Array:
        """On a copy, so that neither its state nor its draws reach the run."""
        module = self._new_module()
        before = self._copier and state_digest(module)
        returned = self._try(module, observations)
        self._changes_itself |= bool(self._copier) and state_digest(module) != before
        if len(_as_list(returned)) > 1 and self._place is None:
            self._place = self._find_action_place(returned, observations)
        outputs = self._action_output(returned)
        self.can_sample = is_distribution(outputs)
        return as_array(pick(outputs, None) if self.can_sample else outputs)

    def _remembers(self, layout: Layout) -> bool:
        """Whether its outputs depend on earlier calls. A module may also keep a value only for others to read."""
        assert self._copier
        module = self._copier.copy()
        batch = noise(layout, np.ones(MEMORY_CALLS))
        for row in range(MEMORY_CALLS):
            outputs = []
            for each in (module, self._copier.copy()):
                output = self._action_output(self._try(each, layout.tree(batch[row : row + 1].copy())))
                outputs.append(as_array(pick(output, None) if is_distribution(output) else output))
            if not np.allclose(outputs[0], outputs[1], equal_nan=True):
                return True
        before = state_digest(module)  # a step counter may matter only late in an episode
        self._try(module, layout.tree(batch[-1:].copy()))
        return _small_values(state_digest(module)) != _small_values(before)

    def ends_in_tanh(self, observations: object) -> bool:
        module = self._new_module()
        inputs = each_array(lambda each: each.requires_grad_(each.is_floating_point()), self._tensors(observations))
        with self._torch.enable_grad(), preserved(process_generators().values()):
            node = getattr(self._action_output(module(inputs)), "grad_fn", None)
        while node and node.name().startswith(RESHAPING):
            node = node.next_functions[0][0]
        return bool(node and node.name().startswith("Tanh"))

    def outputs(self, observations: object, context: Context) -> Array:
        if not self._copies:
            if not self.can_sample:
                return super().outputs(observations, context)
            return self._as_array(self.forward(observations), context, slice(None))
        by_row = {}
        for row in context.active.nonzero()[0].tolist():
            inputs = self._tensors(each_array(lambda array, row=row: array[row : row + 1], observations))
            with self._torch.no_grad():
                outputs = self._copies.call(row, context.rngs.seeds[row] if context.first[row] else None, inputs)
            by_row[row] = self._as_array(self._action_output(outputs), context, slice(row, row + 1))
        padding = next(iter(by_row.values()))
        return np.concatenate([by_row.get(row, padding) for row in range(len(context.active))])

    def _as_array(self, outputs: object, context: Context, rows: slice) -> Array:
        if not is_distribution(outputs):
            return as_array(outputs)
        return as_array(pick(outputs, None if self.deterministic else lambda shape: uniform(context, shape[1:], rows)))


def _as_list(outputs: object) -> list[Any]:
    if isinstance(outputs, tuple | list):
        return list(outputs)
    return list(outputs.values()) if isinstance(outputs, Mapping) else [outputs]


def _small_values(digest: list[Any]) -> list[Any]:
    """Without the large tensors and arrays, which a digest knows only by their address."""
    return [entry for entry in digest if not isinstance(entry[1], int)]
