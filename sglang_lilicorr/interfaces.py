"""What the algorithms see of SGLang, and no more.

The views are protocols that SGLang's own objects satisfy, so they cost nothing and keep SGLang's
names. The services are protocols that each SGLang version's adapters implement.
"""

from collections.abc import Callable, Mapping, MutableSequence, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from sglang_lilicorr.kernels.state_commit import StatePool, StateSlots
from sglang_lilicorr.tree.accept import AcceptResult
from sglang_lilicorr.tree.growth import Tree
from sglang_lilicorr.tree.lattice import Lattice
from sglang_lilicorr.tree.layout import TreeMask

# Views. tests/contract/test_attributes.py names the class behind each.


class SamplingParams(Protocol):
    temperature: float
    top_k: int
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    min_new_tokens: int
    max_new_tokens: int | None
    stop_token_ids: set[int] | None
    custom_params: dict[str, object] | None


class Tokenizer(Protocol):
    eos_token_id: int | None
    additional_stop_token_ids: set[int] | None


class RequestKV(Protocol):
    kv_committed_len: int
    req_pool_idx: int


class Images(Protocol):
    mrope_positions: Tensor | None


class Request(Protocol):
    rid: str
    origin_input_ids: Sequence[int]
    output_ids: MutableSequence[int]
    """Under overlap scheduling, it lacks the tokens of the step before."""
    full_untruncated_fill_ids: Sequence[int]
    sampling_params: SamplingParams
    eos_token_ids: set[int] | None
    tokenizer: Tokenizer | None
    multimodal_inputs: Images | None
    input_embeds: object | None
    lora_id: str | None
    cache_salt: str | None
    """If it has one, nothing that other requests use may learn from its tokens."""
    kv: RequestKV
    is_retracted: bool
    grammar: object | None
    to_finish: object | None
    """Set if the request is to be aborted."""

    def finished(self) -> bool: ...


LogitProcessor = Callable[[Tensor, list[dict[str, object] | None]], Tensor]


class SamplingState(Protocol):
    """A row for each request of a batch."""

    temperatures: Tensor
    sampling_mask_batch_indices: Tensor | None


class SlotTable(Protocol):
    req_to_token: Tensor
    """[requests, positions]: the KV slot of each token."""


class DraftInput(Protocol):
    bonus_tokens: Tensor


class ForwardMode(Protocol):
    def is_extend(self) -> bool: ...


class Batch(Protocol):
    forward_mode: ForwardMode
    reqs: list[Request]
    sampling_info: SamplingState
    spec_info: DraftInput
    req_to_token_pool: SlotTable
    req_pool_indices: Tensor
    seq_lens: Tensor
    seq_lens_cpu: Tensor | None
    has_grammar: bool
    return_logprob: bool
    after_idle_gap: bool
    prefix_lens: list[int]
    """In a prefill, as is the next."""
    extend_lens: list[int]


def is_salted(req: Request) -> bool:
    """Whether its user gave a `cache_salt`. SGLang 1.0 makes one up for a request with images."""
    return bool(getattr(req, "_user_cache_salt", req.cache_salt))


def is_greedy(batch: Batch) -> bool:
    return all(req.sampling_params.top_k == 1 for req in batch.reqs)


class ForwardInputs(Protocol):
    """Of a forward with the same number of tokens for each request, all flat."""

    input_ids: Tensor
    positions: Tensor
    out_cache_loc: Tensor
    req_pool_indices: Tensor
    seq_lens: Tensor


class LogitsOutput(Protocol):
    next_token_logits: Tensor


# Values that pass between the algorithms and the adapters.


class LayerKind(Enum):
    """Of a target's layers, the kind that restricts a draft the most."""

    FULL_ATTENTION = auto()
    SLIDING_WINDOW = auto()
    """Or chunked attention."""
    LATENT_ATTENTION = auto()
    RECURRENT = auto()
    """Gated-delta, KDA, Mamba2 or short convolutions, which our kernels verify."""
    OTHER_RECURRENT = auto()
    SPARSE_ATTENTION = auto()


class VerifySlots(NamedTuple):
    """The reserved KV slots that follow each request's committed tokens."""

    rows: Tensor
    """[N]: each request's row in the slot table."""
    lengths: Tensor
    """[N]: committed tokens."""
    positions: Tensor
    """[N, Q]: length, length + 1, ..."""
    ids: Tensor
    """[N, Q]"""
    host_lengths: Tensor
    """[N], on the host: `lengths`, or more by at most one step's tokens."""

    @property
    def width(self) -> int:
        return self.ids.shape[1]


class VerifyInput(NamedTuple):
    tokens: Tensor
    """[N, Q]"""
    positions: Tensor
    """[N, Q]"""


class OtherSlots(NamedTuple):
    """A step's slots in the pools that a target may have besides. Read them before its forward."""

    window_ids: Tensor | None
    """[N, Q], where sliding windows have a KV pool of their own."""
    states: StateSlots | None


class VerifyOutput(NamedTuple):
    logits_output: LogitsOutput
    """A row for each node."""
    positions: Tensor
    """[N, Q]"""
    hidden: Tensor
    """[N * Q, H]: what the forward's `post_forward` returned."""
    other_slots: OtherSlots
    replayed: bool = False
    keep_alive: object = None
    """The forward's inputs, which the device may still be reading."""
    captures: object = None
    """What else SGLang has recorded of each node, such as its experts."""


class Noise(NamedTuple):
    """What a drafter may know of a request's draws. See `kernels.noise`."""

    seed: int
    bins: int
    temperature: float
    """0 if it is greedy."""


class Row(NamedTuple):
    """One block of one request, in a diffusion model's forward."""

    req: Request
    start: int
    tokens: Sequence[int]
    is_guess: bool = False
    """Its KV goes to slots that outlast no forward."""
    follows: int | None = None
    """The row that holds the block before it, if that is a guess too."""
    is_causal: bool = False
    """Each of its tokens sees only those before it."""


Span: TypeAlias = "slice[int | None, int | None, None]"

Barrier = Callable[[], object]
"""Advances the grammars over the step before, whose result the scheduler has not yet read."""


# Services.


class Ranks(Protocol):
    """Tensor-parallel ranks take the first one's decisions, so that they never diverge."""

    is_leader: bool

    def tp_broadcast(self, values: Tensor) -> Tensor: ...

    def agree(self, number: int, votes: int) -> int:
        """On the host, across DP groups too: the number of the rank with the most votes."""


class DraftRunner(Protocol):
    """The draft model with its KV pool, which has the target's slot ids unless it is a ring."""

    device: str
    dtype: torch.dtype
    slot_table: Tensor
    slot_count: int
    """Of the target's pool."""
    has_ring: bool
    has_shortlist: bool

    def kv_buffers(self) -> list[Tensor]: ...

    def on_forward(self, post_forward: Callable[[ForwardInputs, Tensor], None]) -> None:
        """`post_forward` gets each forward's hidden states, inside its graph."""

    def forward(self, tokens: Tensor, positions: Tensor, slots: VerifySlots) -> None: ...

    def lattice(
        self, slot_hidden: Tensor, last_hidden: Tensor, bonus_tokens: Tensor
    ) -> Lattice: ...

    def add_to_shortlist(self, tokens: Tensor) -> None:
        """These are in the text of a request without a salt, and so join the shortlist."""

    def draft_slots(self, rows: Tensor, lengths: Tensor, slots: Tensor) -> Tensor:
        """For the target's `slots` [N, Q], which follow `lengths` tokens. Padding stays so."""

    def write_kv(self, aux_hidden: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        """Return the hidden states that the keys and values were projected from."""


class TargetRunner(Protocol):
    tree_masks: list[TreeMask]
    """In each layout that some layer reads."""

    def kv_buffers(self) -> list[Tensor]: ...

    def graph_limit(self) -> int:
        """The most requests that a graph takes."""

    def window_kv_buffers(self) -> list[Tensor]: ...

    def state_pool(self) -> StatePool: ...

    def other_slots(self, batch: Batch, slots: VerifySlots) -> OtherSlots: ...

    def on_forward(self, post_forward: Callable[[ForwardInputs, Tensor], Tensor]) -> None:
        """`post_forward` gets each verify's aux hidden states, inside its graph."""

    def verify(self, batch: Batch, slots: VerifySlots, nodes: VerifyInput) -> VerifyOutput: ...

    def idle(self, batch: Batch, width: int) -> None:
        """Join the other DP groups' verify, with no request."""

    def commit_recurrent_states(self, batch: Batch, lengths: Tensor, width: int) -> None:
        """From SGLang's state for each node: the one after each chain's first `lengths`."""


class Sampler(Protocol):
    def draw(self, batch: Batch, requests: Span, logits: Tensor, positions: Tensor) -> Tensor:
        """[n, q] tokens for `logits` [n, q, V] of these requests, which it overwrites."""

    def add_bias(self, batch: Batch, logits: Tensor) -> None:
        """To `logits` [N, Q, V]."""

    def processors(self, batch: Batch) -> Mapping[int, LogitProcessor]:
        """By batch row."""

    def grammar_masks(
        self, batch: Batch, tree: Tree, barrier: Barrier | None
    ) -> Callable[[Tensor], None]:
        """Start the tree's copy to the host. The result masks logits [N * Q, V]."""

    def note_failure(self, req: Request, cause: str) -> None:
        """Why the request will find no next token."""

    def add_logprobs(self, batch: Batch, output: LogitsOutput, accepted: AcceptResult) -> None:
        """And sampling masks, for the requests that want either."""


class DiffusionRunner(Protocol):
    def forward(self, rows: Sequence[Row]) -> tuple[Tensor, bool]:
        """The hidden states before the LM head, and whether a graph was replayed."""

    def room_for_guesses(self, rows: int) -> int:
        """How many of so many guessed rows the next forward has slots for."""

    def logits(self, hidden: Tensor) -> Tensor: ...
