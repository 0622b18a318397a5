"""A group is the episodes that share an environment and a policy, each with its seed and its `{index}`."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import cloudpickle
import numpy as np

from rollcast.data.records import Array
from rollcast.data.variation import OPTIONS, Variation, split_values
from rollcast.options.image_edits import split_edits
from rollcast.options.secrets import without_secrets

INDEX = re.compile(r"\{index\s*([+-]\s*\d{1,10})?(?::(0?\d{1,2})d?)?\}")
SEED_COUNT = 2**32
Index = TypeVar("Index", int, Array)
PROMPT_KEYS = ("prompt", "task_description", "language_instruction")
# In JAX, an episode's reset gets the key of its seed. Step t folds t plus one of these into that key. They lie far
# beyond the numbers that a reset uses when it splits the key or draws from it.
JAX_ENV_KEYS, JAX_POLICY_KEYS = 2**31, 2**30
# How the names of some groups begin, and so their folders of videos. They are stored.
GENERATION, STAGES = "generation-", "stages/"
# Where a video's frames come from: a replay in a reused environment, a replay in a new one, the states that the
# simulator gave as the episode played, or the episode itself.
CaptureMethod = Literal["reuse", "fresh", "states", "live"]
# Whether saved states give an episode's frames: not at all, surely, or as far as a frame of each video shows.
StateUse = Literal["", "whole", "checked"]
# What a reader of the results must know. `rollcast/analysis/counting.py` has the text for each.
Caveat = Literal[
    "", "unrepeatable", "copies", "one copy", "earlier copies", "first episodes", "one build", "one draw", "alike"
]
# Why episodes depend on earlier ones: they follow a series or a count, a wrapper's running statistics, state that
# survives a reset, or the policy's own state. With "asked", only the user says so.
Order = Literal["", "series", "statistics", "leak", "policy", "asked"]
# The version of the rules by which episodes are played and scored. A stored run keeps its own when it is replayed or
# resumed. docs/run-folder.md lists the differences.
FIRST_RULES, RULES = 1, 2


def uses_index(value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(uses_index, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and INDEX.search(value) is not None


def fill(value: Any, index: int) -> Any:
    """The value for one episode. A text that is nothing but the placeholder becomes a number."""

    def number(match: re.Match[str]) -> int:
        return index + int((match[1] or "0").replace(" ", ""))

    if not uses_index(value):
        return value
    if isinstance(value, Mapping):
        return {key: fill(part, index) for key, part in value.items()}
    if isinstance(value, list):
        return [fill(part, index) for part in value]
    if isinstance(value, tuple):
        return tuple(fill(part, index) for part in value)
    if (whole := INDEX.fullmatch(value)) and not whole[2]:
        return number(whole)
    return INDEX.sub(lambda match: format(number(match), match[2] or ""), value)


def episode_seeds(run_seed: int, case: str, indices: Array, bits: int = 32) -> Array:
    """A keyed permutation of the 32-bit numbers (a Feistel network), so no seed repeats in a case.

    With fewer `bits`, a seed that is too large is permuted again until it fits, so the others stay as they are.
    Stored runs are resumed with this function: its values must never change.
    """
    digest = hashlib.blake2b(json.dumps([run_seed, case]).encode(), digest_size=24).digest()
    seeds = _permuted(indices.astype(np.int64) % (1 << bits), digest)
    while (large := seeds >= 1 << bits).any():
        seeds[large] = _permuted(seeds[large], digest)
    return seeds


def _permuted(numbers: Array, digest: bytes) -> Array:
    values = numbers.astype(np.uint32)
    left, right = values >> 16, values & 0xFFFF
    for key in np.frombuffer(digest, "<u4"):
        mixed = (right ^ key) * np.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA77)
        left, right = right, left ^ (mixed >> 16)
    seeds: Array = ((left << 16) | right).astype(np.int64)
    return seeds


def policy_generator(seed: int) -> np.random.Generator:
    """The policy's randomness for an episode: unrelated to the environment's on the same seed."""
    return np.random.default_rng(SEED_COUNT + seed)


def generator_state(generator: object) -> list[int]:
    """Gymnasium's kind of generator as six 64-bit words; all zero for any other kind."""
    if not (isinstance(generator, np.random.Generator) and isinstance(generator.bit_generator, np.random.PCG64)):
        return [0] * 6
    state = generator.bit_generator.state
    words = [word for name in ("state", "inc") for word in divmod(state["state"][name], 2**64)]
    return [*words, state["has_uint32"], state["uinteger"]]


def restored_generator(words: Sequence[int]) -> np.random.Generator:
    bits, (a, b, c, d, has_spare, spare) = np.random.PCG64(), map(int, words)
    position: Any = {"state": a << 64 | b, "inc": c << 64 | d}
    bits.state = {"bit_generator": "PCG64", "state": position, "has_uint32": has_spare, "uinteger": spare}
    return np.random.Generator(bits)


@dataclass(frozen=True)
class Case:
    """One scenario of a run."""

    name: str = ""
    env: Any = None
    env_args: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] | None = None
    seed: int | None = None
    max_steps: int | None = None
    episodes: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)

    def digest(self) -> str:
        """It differs wherever two cases do, even in one element of an array."""
        try:
            content = json.dumps(vars(self), sort_keys=True).encode()
        except (TypeError, ValueError):
            content = cloudpickle.dumps(vars(self))
        return hashlib.sha256(content).hexdigest()[:32]


@dataclass(frozen=True)
class EnvTraits:
    """What the probe found out about a group's environment, and about its policy in that environment."""

    width: int = 1  # the slots in a batch
    one_slot: bool = False  # more than one slot in a process would give wrong results, or none
    is_vector_env: bool = False  # the environment steps a whole batch itself
    switches_cases: bool = False  # each of a batch's slots can play another case at each reset
    tensor_device: str = ""  # where a vector environment keeps its observations, if they are PyTorch tensors
    is_jax_env: bool = False  # it is a pair of pure JAX functions, as in gymnax and Brax
    agents: Sequence[str] = ()  # of a PettingZoo environment
    old_api: bool = False  # `reset` or `step` returns what the old Gym API did
    step_limit: int | None = None
    reward_size: int = 1  # the numbers in each step's reward
    has_prompt: bool = False  # in the `info` of its reset
    caveat: Caveat = ""
    order: Order = ""
    has_own_numbers: bool = False  # the user's own code holds some, which may count episodes
    copies_differ: bool = False  # each copy repeats its own episodes, but they are not another copy's
    env_warnings: Sequence[str] = ()
    ignored_keys: Sequence[str] = ()  # those of --vary whose values changed nothing
    # How it is seeded:
    seed_bits: int = 32  # 31 for a simulator that takes only signed 32-bit seeds
    calls_seed: bool = False  # its `seed()` is called before each reset
    reseeded_generators: Sequence[str] = ()  # the paths of its own generators that are seeded before each reset
    fresh: bool = False  # each episode gets a new environment
    seed_argument: bool = False  # and that one's constructor gets the episode's seed
    # Generators that the whole process shares, such as `np.random`:
    global_generators: Sequence[str] = ()  # those that the environment was seen to draw on
    seeds_global_generators: bool = False  # its own `reset` seeds them
    steps_draw_globally: bool = False  # its `step` draws on them
    policy_generators: Sequence[str] = ()  # those that the policy was seen to draw on
    policy_shares_stream: bool = False  # the policy draws from the environment's stream, as in a plain loop
    policy_repeats: bool = True
    policy_is_pure: bool = False  # it is a JAX function
    policy_carries_state: bool = False  # from one episode to the next, so one copy of it plays them all
    policy_needs_cast: bool = False  # it fails on observations in the form that the environment gives, such as lists
    tuple_actions: bool = False  # it gives tuples for a MultiDiscrete space, and the environment gets those
    policy_warnings: Sequence[str] = ()
    built_weights: str = ""  # a checksum of the arrays that a policy's class holds once it is built
    server_metadata: dict[str, Any] | None = None  # of a policy behind a ws:// address
    # The images of --observe:
    observed_shapes: dict[str, Sequence[int]] = field(default_factory=dict)
    observes_every_step: bool = False  # since leaving a frame out would change the episode or later frames
    # Videos:
    frame_seconds: float = 0.0  # to render and encode one frame
    frame_skip: int = 1  # the simulator's steps in one of the outermost wrapper's
    render_problem: str = ""  # why it gives no frames
    replay_problem: str = ""  # why an episode cannot be played again from its seed and actions
    draws_from_states: StateUse = ""  # but its states, loaded into another copy, give its frames


@dataclass(frozen=True)
class Group:
    """Episodes that share an environment and a policy."""

    number: int = 0
    name: str = ""
    case: str = ""  # groups with the same case play the same seeds
    env: str = ""
    env_args: dict[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Sequence[Any]] = ()  # each a name, and its keywords
    options: dict[str, Any] | None = None  # for `reset`
    varied: dict[str, Any] = field(default_factory=dict)  # the ranges and lists of --vary, by key
    max_steps: int | None = None
    observe: dict[str, Any] = field(default_factory=dict)  # the sources of the images that the policy gets, by name
    team: Sequence[str] = ()  # patterns for the agents whose rewards make up the return; none for all
    first_seed: int | None = None  # given by the user, in place of the run's permutation
    fields: dict[str, Any] = field(default_factory=dict)
    individual: int | None = None  # its place in a generation
    policy_label: str = ""  # where a run has several
    policy: str = ""  # its whole name, where a run has several
    policy_checksum: str = ""
    training: dict[str, Any] = field(default_factory=dict)  # the fields of a `Training`, where a run has several
    subfolders: tuple[str, ...] = ("",)  # the folders under videos/ whose rankings it competes in
    seeded: bool = True  # whether each episode starts from its own seed
    build_seed: int | None = 0  # for what a constructor draws from global generators; None for new numbers each time
    capture: CaptureMethod | None = None  # None until it has been planned
    in_order: bool = False  # one copy of the environment plays all episodes, one after another
    is_mixed: bool = (
        False  # its episodes are drawn in a stream, and their indices run through all of the stream's cases
    )
    cycle: int | None = None  # in such a stream, it has only so many different episodes, which then come again
    definition: str = ""  # the digest of its case, in such a stream
    rules: int = RULES
    traits: EnvTraits = field(default_factory=EnvTraits)

    @property
    def width(self) -> int:
        return 1 if self.in_order else self.traits.width

    @property
    def captures_as_it_plays(self) -> bool:
        """Whether a video can be had only of an episode that was ranked when it ended."""
        return self.capture in ("states", "live")

    @property
    def takes_prompt_from_info(self) -> bool:
        return self.traits.has_prompt and not self.fields.get("prompt")

    @property
    def holds_one_copy(self) -> bool:
        """Whether an actor must close its environments before it builds one for a replay."""
        return self.width == 1 or self.traits.is_vector_env

    @property
    def named_values(self) -> list[Any]:
        """The values that may name a file which other nodes need."""
        sources = (split_edits(source)[0] for source in self.observe.values())
        listed = (value for values in self.variation.lists.values() for value in values)
        return [self.env, *self.env_args.values(), *listed, *(name for name, _ in self.wrappers), *sources]

    @functools.cached_property
    def variation(self) -> Variation:
        return Variation(self.varied)

    def env_args_at(self, index: int) -> dict[str, Any]:
        """The environment's arguments for one episode."""
        arguments: dict[str, Any] = fill(self.env_args, index := self.in_cycle(index))
        return arguments | split_values(self.variation.values_at(index))[0]

    def options_at(self, index: int) -> dict[str, Any] | None:
        """The options for one episode's reset."""
        index = self.in_cycle(index)
        options: dict[str, Any] | None = None if self.options is None else fill(self.options, index)
        varied = split_values(self.variation.values_at(index))[1] if self.varied else None
        return (options or {}) | varied if varied else options

    def values_at(self, index: int) -> dict[str, Any]:
        """What sets an episode apart: its varied values, and the arguments, options and fields of its case."""
        values, index = {}, self.in_cycle(index)
        if self.case or self.kind == "individual":
            values = self.env_args | {OPTIONS + key: value for key, value in (self.options or {}).items()}
            for name, value in self.fields.items():
                values[f"fields.{name}" if name in values or name in self.varied else name] = value
        filled: dict[str, Any] = without_secrets(fill(values, index))
        return filled | self.variation.values_at(index)

    def in_cycle(self, index: Index) -> Index:
        return index % self.cycle if self.cycle else index

    def with_fixed_values(self, values: Mapping[str, object]) -> "Group":
        """A group that is not varied, and has these values in every episode."""
        arguments, options = split_values(values)
        all_options = (self.options or {}) | options if options else self.options
        return replace(self, varied={}, env_args=self.env_args | arguments, options=all_options)

    @property
    def kind(self) -> Literal["individual", "stage", "ordinary"]:
        """An individual of a generation, an evaluation in the middle of training, or a policy in a case."""
        return "ordinary" if self.individual is None else "stage" if self.name.startswith(STAGES) else "individual"

    def with_traits(self, **traits: Any) -> "Group":
        return replace(self, traits=replace(self.traits, **traits))

    @functools.cached_property
    def seeds_key(self) -> tuple[str, int | None, int | None, int]:
        """Groups of a run with equal keys give an index the same seed."""
        case = "" if self.is_mixed and not self.cycle else self.case
        return case, self.first_seed, self.cycle, self.traits.seed_bits

    def seeds(self, run_seed: int, indices: Array) -> Array:
        indices = self.in_cycle(indices)
        if self.varied:
            indices = indices // self.variation.cells
        if self.first_seed is None:
            return episode_seeds(run_seed, self.seeds_key[0], indices, self.traits.seed_bits)
        return (self.first_seed + indices.astype(np.int64)) % (1 << self.traits.seed_bits)


def prompt_in(info: Mapping[str, object]) -> dict[str, str]:
    """The field "prompt", if `info` has one."""
    texts = (text for key in PROMPT_KEYS if isinstance(text := info.get(key), str) and text)
    return next(({"prompt": str(text)} for text in texts), {})


def field_name(heading: str) -> str:
    """One spelling, for the few free fields that Rollcast itself reads."""
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def filled_fields(fields: Mapping[str, object]) -> dict[str, Any]:
    """Those that have a value, under their names in that spelling."""
    is_empty = {name: value is None or (isinstance(value, str) and not value) for name, value in fields.items()}
    return {field_name(name): value for name, value in fields.items() if not is_empty[name]}
