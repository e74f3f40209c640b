"""Parts for a method's author, beside the seams that `covey` itself exports. docs/kit.md describes each."""

from typing import TYPE_CHECKING

from covey.lazy import attach

if TYPE_CHECKING:
    from covey.config.evaluation import EvalConfig as EvalConfig
    from covey.config.model import LoraConfig as LoraConfig, ModelConfig as ModelConfig
    from covey.config.rewards import RewardConfig as RewardConfig
    from covey.config.rollout import RolloutConfig as RolloutConfig
    from covey.config.section import Source as Source
    from covey.config.sources import check_source as check_source, locate as locate, suffix_of as suffix_of
    from covey.data.encoding import open_text as open_text
    from covey.data.rows import Chain as Chain, Record as Record, Rows as Rows, where as where
    from covey.data.sources import open_source as open_source
    from covey.data.table import Table as Table, read_rows as read_rows, read_table as read_table
    from covey.data.word_problems import word_problems as word_problems, write_rows as write_rows
    from covey.episodes.taking import OBSERVATION as OBSERVATION
    from covey.episodes.text_tool import Reply as Reply
    from covey.episodes.turns import Turns as Turns
    from covey.errors import require_extra as require_extra, suggest as suggest
    from covey.evaluation.scores import estimate as estimate, sample_held_out as sample_held_out
    from covey.evaluation.statistics import Comparison as Comparison, compare as compare, interval as interval
    from covey.grading.extract import answer_block as answer_block, last_boxed as last_boxed
    from covey.grading.maths import equivalent as equivalent, final_answer as final_answer, gold_answer as gold_answer
    from covey.media.conversation import with_request as with_request
    from covey.model.distribution import Distribution as Distribution
    from covey.model.head import Loss as Loss, Scores as Scores, score_choices as score_choices
    from covey.model.loading import load_tokenizer as load_tokenizer
    from covey.model.network import Embedded as Embedded, Network as Network
    from covey.model.pack import Family as Family, Pack as Pack, split_by_tokens as split_by_tokens
    from covey.objective.advantages import centred as centred
    from covey.ranks.world import World as World
    from covey.recipe.base import Footprint as Footprint
    from covey.recipe.importer import Importer as Importer
    from covey.recipe.ledger import Ledger as Ledger, Rules as Rules
    from covey.recipe.media import MediaRecipe as MediaRecipe, Split as Split
    from covey.report.console import console as console, printable as printable
    from covey.rewards.base import apply_rewards as apply_rewards
    from covey.rewards.built_in import EXTRACTED as EXTRACTED, Log as Log, question_of as question_of
    from covey.rollouts import (
        LATENT as LATENT,
        Action as Action,
        Insertion as Insertion,
        Messages as Messages,
        last_reply as last_reply,
    )
    from covey.runs.checkpoints import find_checkpoints as find_checkpoints
    from covey.sampling.prepack import prepacked as prepacked
    from covey.sampling.states import StateReader as StateReader, state_reader as state_reader
    from covey.sampling.steering import Sampler as Sampler
    from covey.seeds import derive_seed as derive_seed
    from covey.storage import building as building, digests as digests
    from covey.tasks.chat import as_rows as as_rows
    from covey.tasks.media import MediaTask as MediaTask
    from covey.training.learner import Learner as Learner
    from covey.training.parts import Kept as Kept
    from covey.training.stage import Reference as Reference
    from covey.training.weights import Snapshot as Snapshot
else:
    __all__, __getattr__ = attach(__name__)
