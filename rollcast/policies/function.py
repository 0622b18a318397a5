"""Plays a function of one observation, or an object that keeps state between its calls, as a batched policy."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from types import CodeType, MethodType
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Tuple

from rollcast.data.agents import each_array
from rollcast.data.arrays import as_array
from rollcast.data.layout import ActionLayout, Layout, MisfitError, in_form_of
from rollcast.errors import InputError
from rollcast.policies.copying import Copier, has_model_method, rehearsal
from rollcast.policies.interface import Chunk, Context, CopiedForEpisodes, HoldsRandomness, RowError, StateLostError
from rollcast.policies.sampling import is_distribution, pick
from rollcast.standalone.generators import (
    derived_seed,
    find_generators,
    is_generator,
    jax_keys,
    seed_jax_keys,
    set_seed,
)
from rollcast.standalone.objects import attributes, is_users_code, walk
from rollcast.standalone.signatures import parameters

FLAGS_REFUSED = (
    "--deterministic and --stochastic are for model files, and for functions that return a distribution. "
    "Other code of your own takes --policy-arg."
)
MODE_TAKEN = "The policy returns a distribution, and its most likely action is played. --stochastic samples from it."
TAKEN_AS_CHUNK = (
    "The policy returns several actions at once, and they are played in turn as a chunk. "
    "If that is meant, return rollcast.Chunk(actions)."
)
RESET_NOT_CALLED = (
    "The policy's reset() is not called, because it needs arguments. Each episode starts from a copy of the object as "
    "you gave it. Give those arguments default values, and it is called."
)


def problem_calling(function: Any, /, *positional: Any, **keywords: Any) -> str:
    """Why these arguments do not fit, or nothing if they do."""
    try:
        inspect.signature(function).bind(*positional, **keywords)
    except TypeError as error:
        return str(error)
    except ValueError:  # a built-in that shows no signature
        pass
    return ""


def wants_info(function: object) -> bool:
    """Whether it has a parameter named `info`, other than the observation's, that nothing has filled yet."""
    return "info" in list(parameters(function))[1:] and "info" not in getattr(function, "keywords", {})


def wants_case(function: object) -> bool:
    """Whether it needs a parameter named `case`, other than the observation's. One with a default is the user's own."""
    return any(each.name == "case" and each.default is each.empty for each in list(parameters(function).values())[1:])


def words_in(code: CodeType) -> Iterator[str]:
    """The attributes, globals and texts that some code names, and `case` if it has such a parameter."""
    yield from (*code.co_names, *{"case"}.intersection(code.co_varnames))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from words_in(constant)
        else:
            parts = constant if isinstance(constant, tuple | frozenset) else [constant]
            yield from (part for part in parts if isinstance(part, str))


def owner_of(function: object) -> Any:
    """The object whose state a call can change."""
    while isinstance(function, functools.partial):
        function = function.func
    return function.__self__ if isinstance(function, MethodType) else function


def _is_model(value: object, known: Container[int]) -> bool:
    """It is compiled, or has weights beyond the `known` objects. Any other callable may be one episode's plan."""
    if has_model_method(value) or hasattr(value, "__wrapped__"):
        return True
    if not callable(value) or (inspect.isroutine(value) and is_users_code(value)):
        return False
    return any(id(each) not in known for each in Copier([value]).weights)


class EpisodeFunctions:
    """Gives each episode its own copy of a callable, reset and with its generators seeded."""

    def __init__(self, function: Callable[..., Any]) -> None:
        reset = getattr(owner_of(function), "reset", None)
        self._has_reset = callable(reset) and not problem_calling(reset)
        self.warnings = [RESET_NOT_CALLED] if callable(reset) and not self._has_reset else []
        self._is_plain = inspect.isroutine(function) and not isinstance(function, MethodType)
        self._copies: dict[Hashable, Callable[..., Any]] = {}  # by slot
        self._with_shared_arrays: set[Hashable] = set()
        self._shares_arrays, self._was_called = not self._is_plain, False
        self.carries_state = False  # a slot keeps its copy from one episode to the next
        self._copy_from(function)

    def _copy_from(self, template: Callable[..., Any]) -> None:
        self._copier = Copier(template) if self._shares_arrays else Copier(template, largest_array=math.inf)
        self._shared_generators = {id(each): each for _, each in find_generators(template)}
        self._has_jax_keys = any(jax_keys(template))

    def call(self, slot: Hashable, seed: int | None, /, *args: object, **keywords: object) -> Any:
        """Calls the slot's copy. A `seed` begins an episode, with a new copy."""
        try:
            if seed is not None:
                self._begin(slot, seed)
            output = self._copies[slot](*args, **keywords)
        except (ValueError, TypeError) as error:
            if slot not in self._with_shared_arrays or "read-only" not in str(error):
                raise
            self._shares_arrays = False
            self._copy_from(self._copier.original)
            self.forget(slot)
            if seed is None:
                raise StateLostError("The policy keeps state in a large array. Each slot now gets its own.") from None
            return self.call(slot, seed, *args, **keywords)
        if not self._was_called:
            self._was_called = True
            if self._keep_what_the_first_call_made(self._copies[slot], args, keywords):
                return self.call(slot, seed, *args, **keywords)  # now with those generators seeded
        return output

    def forget(self, slot: Hashable) -> None:
        self._copies.pop(slot, None)
        self._with_shared_arrays.discard(slot)

    def _begin(self, slot: Hashable, seed: int) -> None:
        if self.carries_state and slot in self._copies:
            if self._has_reset:
                owner_of(self._copies[slot]).reset()
            return
        self.forget(slot)
        if self._shares_arrays:
            self._with_shared_arrays.add(slot)
        self._copies[slot] = self._copier.original if self._is_plain else self._copier.copy()
        self._prepare(self._copies[slot], seed)

    def _prepare(self, function: Callable[..., Any], seed: int) -> None:
        owner = owner_of(function)
        if hasattr(owner, "load_state_dict") and hasattr(owner, "eval"):
            owner.eval()
        self._seed_generators(function, seed, search=bool(self._shared_generators))
        if self._has_reset:
            owner.reset()

    def _seed_generators(self, function: Callable[..., Any], seed: int, search: bool) -> None:
        if search:
            for path, generator in find_generators(function):
                if id(generator) not in self._shared_generators:
                    set_seed(generator, derived_seed(seed, f"policy{path}"))
        if self._has_jax_keys and function is not self._copier.original:
            seed_jax_keys(function, seed)

    def reseed(self, slot: Hashable, seed: int) -> None:
        """Within an episode. The copy keeps the rest of its state."""
        if slot in self._copies:
            self._seed_generators(self._copies[slot], seed, search=True)

    def _keep_what_the_first_call_made(self, used: Callable[..., Any], args: Any, keywords: Any) -> bool:
        """Later copies start with the models and generators that this one made. Says whether it made a generator."""
        had, has = (attributes(owner_of(each)) for each in (self._copier.original, used))
        new = {name: value for name, value in has.items() if had.get(name) is None and value is not None}
        known = {id(part) for _, part in walk([has[name] for name in has.keys() - new.keys()])} if new else ()
        keys = [name for _, holder, name in jax_keys(used) if holder is owner_of(used)]
        generators = [name for name, value in new.items() if is_generator(value) or name in keys]
        kept = [name for name, value in new.items() if _is_model(value, known)]
        if kept:  # so is what was loaded along with them, such as their statistics
            others = [name for name in new if name not in (*kept, *generators)]
            kept += [name for name in others if not self._fills_again(name, new, args, keywords)]
        if kept or generators:
            self._copy_from(self._copy_with({name: new[name] for name in (*kept, *generators)}))
        return bool(generators)

    def _copy_with(self, values: Mapping[str, object]) -> Any:
        template = self._copier.copy()
        for name, value in values.items():
            object.__setattr__(owner_of(template), name, value)
        return template

    def _fills_again(self, name: str, filled: Mapping[str, object], args: Any, keywords: Any) -> bool:
        """Whether a call sets this attribute, where all the others are filled already."""
        template = self._copy_with({other: filled[other] for other in filled if other != name})
        trial = Copier(template, largest_array=math.inf).copy()
        with rehearsal(self._copier.original):
            self._prepare(trial, 0)
            trial(*args, **keywords)
        return attributes(owner_of(trial)).get(name) is not None


class FunctionPolicy(HoldsRandomness, CopiedForEpisodes):
    """Calls `function(observation)` for each active row, with `info` and `case` if it has such parameters."""

    def __init__(
        self,
        function: Callable[..., Any],
        observation_space: Space[Any],
        action_space: Space[Any],
        deterministic: bool | None = None,
    ) -> None:
        self._functions = EpisodeFunctions(function)
        self._wants_info = wants_info(function)
        self._wants_case = wants_case(function)
        self.users_code, self.warnings = function, self._functions.warnings
        self._deterministic, self._gives_chunks, self.gives_tuples = deterministic, False, False
        self.observation_of: Callable[[Any, int], Any] = Layout(observation_space).row  # from a batch, by row
        self._actions = ActionLayout(action_space)
        self._padding = self._actions.split(self._actions.blank(1))[0]

    def act(self, observations: object, context: Context) -> Any:
        actions = [self._padding] * len(context.active)
        first = context.first.tolist()
        call, isolated = self._functions.call, context.global_generators.any_isolated
        takes_ints = type(self._padding) is int and self._deterministic is None
        plain_shape = self._actions.shape if self._deterministic is None and not self._actions.nested else None
        rows, given = context.active.nonzero()[0].tolist(), context.given_observations
        answered, context.answered = context.answered, {}
        for row in rows:
            if row in answered:  # a second call would advance its state twice
                actions[row] = answered[row]
                continue
            observation = self.observation_of(observations, row)
            if given and type(given[row]) is not np.ndarray:
                observation = in_form_of(given[row], observation)
            seed = context.rngs.seeds[row] if first[row] else None
            if isolated:
                context.switch_stream(row)
            try:
                if self._wants_info or self._wants_case:
                    output = call(row, seed, observation, **self._keywords(context, row))
                else:
                    output = call(row, seed, observation)
                if takes_ints and type(output) is int:
                    actions[row] = output
                elif type(output) is np.ndarray and output.shape == plain_shape:
                    actions[row] = output.copy()  # the function may fill the same array for the next row
                else:
                    actions[row] = self._as_reply(output, context, row)
            except Exception as error:
                context.answered = answered | {earlier: actions[earlier] for earlier in rows if earlier < row}
                raise RowError(row) from error
        if self._gives_chunks:
            return Chunk([action.actions if isinstance(action, Chunk) else [action] for action in actions])
        return actions

    def carry_state(self) -> None:
        self._functions.carries_state = True

    def _keywords(self, context: Context, row: int) -> dict[str, Any]:
        keywords = {"info": context.infos[row]} if self._wants_info else {}
        return keywords | {"case": context.cases[row]} if self._wants_case else keywords

    def reseed(self, row: int, seed: int) -> None:
        self._functions.reseed(row, seed)

    def _as_reply(self, output: object, context: Context, row: int) -> Any:
        """An action, or a Chunk of them."""
        shape: tuple[int, ...] = getattr(output, "shape", ())
        if len(shape) > 1 and shape[0] > 1 and shape[1:] == self._actions.shape:
            if TAKEN_AS_CHUNK not in self.warnings:
                self.warnings.append(TAKEN_AS_CHUNK)
            output = Chunk(output)
        if not isinstance(output, Chunk):
            return self._as_action(output, context, row)
        self._gives_chunks = True
        self.gives_tuples |= isinstance(output.actions, list) and any(type(each) is tuple for each in output.actions)
        return Chunk(self._actions.split(self._actions.pack_chunk(output.actions)))

    def _as_action(self, output: object, context: Context, row: int) -> Any:
        """A copy in the space's shape: the function may fill the same array for the next row."""
        layout = self._actions
        if isinstance(output, tuple) and begins_with_the_action(output, layout):
            output = output[0]
        self.gives_tuples |= isinstance(output, tuple)
        if is_distribution(output):
            if self._deterministic is None and MODE_TAKEN not in self.warnings:
                self.warnings.append(MODE_TAKEN)
            rng = context.rngs[row]
            output = pick(output, rng.random if self._deterministic is False else None)
        elif self._deterministic is not None:
            raise InputError(FLAGS_REFUSED)
        if layout.nested:
            action = each_array(lambda part: as_array(part) if hasattr(part, "detach") else part, output)
            return layout.split(layout.pack([copy.deepcopy(action)], np.ones(1, bool)))[0]
        array = as_array(output)
        if array.shape not in (layout.shape, (1, *layout.shape)) and not array.size == np.size(self._padding) == 1:
            advice = "Is it a policy for another environment?"
            if not layout.shape and array.size == getattr(layout.space, "n", None):
                advice = "If those are probabilities or scores, return their argmax, or a sample."
            raise MisfitError(
                f"The policy's action has shape {array.shape}, but {layout.space} needs {layout.shape}. {advice}"
            )
        return array.reshape(layout.shape).copy()


def begins_with_the_action(output: tuple[Any, ...], layout: ActionLayout) -> bool:
    """Whether this is (action, other outputs), as from `predict`, and not an action of several numbers."""
    if len(output) < 2 or (isinstance(layout.space, Tuple) and output[1] is not None):
        return False
    if is_distribution(output[0]) or isinstance(output[0], Mapping) or output[1] is None:
        return True
    if layout.nested:
        return False
    if isinstance(output[1], tuple):
        raise MisfitError(
            "The policy returns an action and a recurrent state, and never gets that state back. Give the model "
            "itself, or an object that keeps the state in an attribute and clears it in reset()."
        )
    if not all(map(_is_number, output)):  # unless they are the rows of an action
        return (len(output), *np.shape(output[0])) != layout.shape
    # A choice with its log-probability, and no vector that was meant for another environment.
    return not layout.shape and _is_whole(output[0]) and not _is_whole(output[1])


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _is_whole(value: object) -> bool:
    return as_array(value).dtype.kind in "biu"
