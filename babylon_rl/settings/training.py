"""The settings of training, and of the machines that it runs on."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from babylon_rl.settings.fields import (
    DEFAULT_ARCHETYPE,
    AbsolutePath,
    ArchetypeName,
    ModelName,
    Section,
    Shares,
    Url,
    Urls,
    archetype_name,
    comma_separated,
)

Port = Annotated[int, Field(ge=1, le=65535)]


class TrainingSettings(Section):
    """These say what is trained, and [how it learns](learning.md)."""

    base_model: ModelName = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A model's name on the Hugging Face Hub, or a folder. It needs safetensors weights and a chat
    template."""
    base_revision: str | None = None
    """The [commit, tag or branch](training.md#base-models) of the base model on the Hub. By default
    it is that of the adapter that is continued, or else the newest."""
    archetype: ArchetypeName = DEFAULT_ARCHETYPE
    """The archetype whose adapter is trained. The adapter of `default` learns from every
    archetype."""
    archetypes: str | None = None
    """[Several archetypes](operating.md#what-a-run-does-next) for each run to train in turn, with
    commas between them. It is ignored when `training.archetype` names one other than `default`."""
    mode: Literal["offline", "online", "hybrid"] = "offline"
    """Training learns from logs (`offline`), from [fresh rollouts](learning.md#online-and-hybrid)
    (`online`), or from both (`hybrid`)."""
    objective: str = "auto"
    """[The objective](learning.md) for logs: `exact`, `sampled`, `tapered` or
    `imitation`. With `auto`, it is chosen to suit them."""
    engine: Literal["native", "trl"] = "native"
    """With `trl`, [TRL's `GRPOTrainer`](learning.md#sampled-grpo) does the training. That needs
    the objective `sampled`."""
    trl_loss: str = "dr_grpo"
    """The `loss_type` of TRL's `GRPOTrainer`, such as `dapo`, `cispo` or `sapo`."""
    stakes: Shares = "0.01,0.02,0.05"
    """The stakes that [the exact objective](learning.md#the-exact-objective) chooses from, as
    shares of the balance."""
    risk_aversion: Annotated[float, Field(ge=0, le=20)] = 1
    """How cautiously [a profit is valued](rewards.md#what-a-profit-is-worth), in scoring, in
    training and at the gate. At 1 it is log growth, and a higher value favours smaller stakes."""
    critic_weight: PositiveFloat = 20
    """The weight of the forecasts' loss beside the policy's. A logit is the difference of two
    answers, so its gradient is far the smaller, and at 1 the policy's noise drowns it."""
    kl_weight: PositiveFloat = 0.04
    """The weight of the exact objective's KL penalty, which holds the written replies near the
    logs' mix of actions."""
    ending_tokens: NonNegativeFloat = 4
    """The rest of a reply, once its action is chosen, is imitated with the weight of at most this
    many tokens, since a post's words are mostly noise."""
    trading_prior: Annotated[float, Field(gt=0, lt=1)] = 0.4
    """The prior's share for trades, of trades and waits together. Below a half, it takes an edge
    for a written reply to trade."""
    min_edge: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """A bet or a sale is made only if it is expected to gain over this share of its amount."""
    prompts_per_step: PositiveInt = 4
    """The number of prompts in a step of the exact objective."""
    exact_depth: Annotated[float, Field(gt=0, le=1)] = 1
    """The share of the model's layers, from the top, that the exact objective trains. The `cpu`
    profile trains about half, which makes a step shorter."""
    exact_rate_factor: PositiveFloat = 1
    """The exact objective's steps take this multiple of the learning rate."""
    validation_share: Annotated[float, Field(ge=0, le=0.5)] = 0.08
    """The share of the prompts that is [held out](learning.md#held-out-markets) to measure
    progress."""
    patience: PositiveInt = 3
    """Sampled GRPO stops after this many measurements on held-out prompts without a new best."""
    lora_rank: PositiveInt = 16
    """The rank of the LoRA adapter."""
    lora_alpha: PositiveInt = 32
    """The adapter's output is scaled by this number over its rank."""
    learning_rate: PositiveFloat = 3e-4
    """The peak of the learning rate."""
    min_learning_rate: NonNegativeFloat = 5e-5
    """The learning rate at the end of the schedule."""
    schedule: Literal["plateau", "constant", "linear", "cosine"] = "plateau"
    """The shape of the learning rate. With `plateau` it holds, and then falls over the last
    half."""
    warmup_steps: NonNegativeInt = 3
    """The learning rate rises to its peak over this many steps."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are clipped to this norm."""
    even_stakes: bool = True
    """Scale advantages by [the size of the stake](learning.md#the-tapered-loss), so that luck does
    not favour large bets."""
    gradient_history: NonNegativeInt = 12
    """Each gradient is [whitened](learning.md#the-optimiser) against this many earlier steps. The
    exact objective does without."""
    averaged_share: Annotated[float, Field(ge=0, le=1)] = 0.3
    """The adapter is the mean of the weights over this share of the steps, at the end. With 0, it
    is the last step's."""
    trajectories_per_step: PositiveInt = 6
    """A step on logged replies takes whole groups until it has this many trajectories."""
    max_steps: PositiveInt = 1000
    """The most steps that one training may take."""
    minutes: Annotated[float, Field(gt=0, le=1_000_000)] = 40
    """The longest that one training may take."""
    max_passes: PositiveInt = 3
    """The most passes over one batch."""
    repeat_budget_tokens: NonNegativeInt = 60_000
    """A batch is passed over again only while the tokens computed stay within this budget."""
    max_sample_tokens: Annotated[int, Field(ge=16)] = 4096
    """A longer sample is [shortened or dropped](training.md#prompts-that-fit). The GPU profiles
    raise this limit."""
    row_tokens: PositiveInt = 4096
    """The number of tokens in one forward pass. It changes the memory needed, and not the
    result."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed of the adapter, the order of the data, the rollouts and the benchmark's worlds."""

    @property
    def archetypes_in_turn(self) -> list[str]:
        """Return the archetypes that a run works on, in order."""
        listed = dict.fromkeys(map(archetype_name, comma_separated(self.archetypes)))
        return list(listed) if listed and self.archetype == DEFAULT_ARCHETYPE else [self.archetype]

    @property
    def stake_shares(self) -> list[float]:
        """Return `stakes` as numbers."""
        return [float(share) for share in comma_separated(self.stakes)]

    @model_validator(mode="after")
    def _engine_suits_the_objective(self) -> Self:
        if self.engine == "trl" and (self.objective, self.mode) != ("sampled", "offline"):
            raise ValueError(
                "the engine `trl` needs the objective `sampled` and the mode `offline`"
            )
        return self


class OnlineSettings(Section):
    """These apply to [training on fresh rollouts](learning.md#online-and-hybrid)."""

    hybrid_ratio: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """The share of a hybrid run's steps that learn from rollouts."""
    states: PositiveInt = 8
    """The number of game states in a step."""
    group_size: Annotated[int, Field(ge=2)] = 4
    """The number of replies that are sampled at each state."""
    prompts: Literal["compact", "full"] = "full"
    """The form of the simulator's prompts."""
    max_reply_tokens: PositiveInt = 192
    """The most tokens in a sampled reply."""
    clip: PositiveFloat = 0.2
    """The importance ratio is clipped to within this distance of 1."""
    kl_weight: NonNegativeFloat = 0.2
    """The weight of the KL penalty, which holds the policy near the adapter that the run started
    from."""
    learning_rate_share: PositiveFloat = 0.5
    """The share of the learning rate that an online step takes."""
    bridge_url: Url | None = None
    """The URL of [the game's bridge](learning.md#the-bridge), to play there in place of the
    simulator."""
    settle_ticks: PositiveInt = 1
    """On a bridge that cannot fork, a reply's result is measured after this many ticks."""


class HardwareSettings(Section):
    """These describe [the machines](training.md) that training runs on."""

    gpus: NonNegativeInt = 0
    """The number of GPUs on each node. Each runs one rank."""
    gpu_memory_gb: PositiveFloat | None = None
    """The memory of the card that `babylon-rl profiles` plans for, in GiB."""
    gpu_teraflops: PositiveFloat | None = None
    """That card's peak rate in bfloat16, from which `babylon-rl profiles` estimates the pace."""
    host_memory_gb: PositiveInt | None = None
    """The memory that a run on Kubernetes asks for, in GiB. By default it is the pool's."""
    cpu_ranks: PositiveInt = 1
    """The number of ranks on each node when there are no GPUs."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """With `ddp` every rank holds the whole model. With `fsdp` the ranks share it out, which needs
    weights that are not quantised."""
    dtype: Literal["auto", "float32", "bfloat16"] = "float32"
    """The type of the base model's weights. With `auto`, which the `cpu` profile sets, it is
    bfloat16 on a CPU that has instructions for it, if the weights were saved in it and the model is
    no Qwen2. Otherwise it is float32."""
    quantisation: Literal["none", "8bit", "4bit"] = "none"
    """The base model's weights can be held in 8 or 4 bits, to save memory."""
    gradient_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    attention: Literal["auto", "blockwise", "flex"] = "auto"
    """The [attention kernel](training.md#base-models) of training. With `auto`, it is the
    fastest that agrees with plain attention on the device."""
    nodes: PositiveInt = 1
    """The number of [machines](training.md#ranks-and-nodes) that train together."""
    address: str = "127.0.0.1"
    """The address of the first machine, where the others meet it."""
    port: Port | None = None
    """The port where the ranks meet. By default it is 29500 for several machines, and any free
    port for one."""
    check: bool = True
    """Before it trains, a run checks that the model fits the cards, the host and the disk."""

    @property
    def ranks_per_node(self) -> int:
        """Return the number of training processes on each machine."""
        return self.gpus or self.cpu_ranks

    @property
    def ranks(self) -> int:
        """Return the number of training processes on all the machines."""
        return self.nodes * self.ranks_per_node

    @model_validator(mode="after")
    def _can_be_combined(self) -> Self:
        if self.strategy == "fsdp" and self.quantisation != "none":
            raise ValueError("fsdp shards only weights that are not quantised, so choose one")
        return self


class CheckpointSettings(Section):
    """These say how training is saved so that it [survives a crash](training.md#crashes)."""

    folder: AbsolutePath | None = None
    """The folder that checkpoints go in. By default it is in the home."""
    every: PositiveInt = 20
    """A checkpoint is saved after this many steps."""
    minutes: PositiveFloat = 5
    """A checkpoint is also saved after this long without one."""
    keep: PositiveInt = 2
    """The number of checkpoints that are kept."""
    resume: AbsolutePath | None = None
    """A checkpoint to resume from. It is needed only for one that was moved."""


class VllmSettings(Section):
    """These name a running vLLM server, or say how to [start one](training.md#vllm)."""

    url: Url | None = None
    """The URL of a vLLM server that is already running."""
    replicas: Urls | None = None
    """The URLs of more servers for the gateway to use, with commas between them."""
    command: str | None = None
    """The `vllm` program of another environment, which is started when it is needed."""
    port: Port = 9001
    """The port of the server that is started."""
    tensor_parallel: PositiveInt = 1
    """The number of cards that the server spreads the model over."""
    memory_share: Annotated[float, Field(ge=0, lt=1)] = 0
    """The server's share of each card's memory. With 0, vLLM chooses. The GPU profiles give it
    0.85, since nothing trains during the benchmark."""
    rollout_memory_share: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The most that the server takes of each card while it runs beside training, for rollouts."""
    quantisation: Literal["none", "fp8", "bitsandbytes"] = "none"
    """How the server quantises the model's weights."""
    context_tokens: PositiveInt = 8192
    """The server's limit on a prompt and its reply. The GPU profiles raise it to 10,240."""
    max_lora_rank: PositiveInt = 16
    """The highest rank of an adapter that the server accepts. It is rounded up to one that vLLM
    takes."""
    arguments: str | None = None
    """More arguments for `vllm serve`, as a shell would take them."""
    min_version: Annotated[str, Field(pattern=r"^\d+(\.\d+){0,2}$")] = "0.35"
    """No adapter is deployed or benchmarked on a server that is older than this."""
    timeout_seconds: PositiveFloat = 120
    """How long a request may take, for a rollout, a benchmark or the loading of an adapter."""
    start_seconds: PositiveFloat = 1200
    """How long the server may take to start."""

    def beside_training(self) -> Self:
        """Return these settings with the share of memory that the server gets during rollouts."""
        if self.rollout_memory_share is None:
            return self
        share = min(self.rollout_memory_share, self.memory_share or 1)
        return self.model_copy(update={"memory_share": share})

    @property
    def urls(self) -> list[str]:
        """Return every server that agents' calls may go to."""
        return list(dict.fromkeys(comma_separated(f"{self.url or ''},{self.replicas or ''}")))


class WandbSettings(Section):
    """These say where [metrics](training.md#metrics) go in Weights & Biases."""

    mode: Literal["online", "offline", "off"] | None = None
    """By default W&B is online where `WANDB_API_KEY` is set, and off elsewhere. W&B's own
    `WANDB_MODE` and `WANDB_DISABLED` can only make it send less."""
    project: str = "babylon-training"
    """The project that the run goes in."""
    entity: str | None = None
    """The team or the user that owns the project."""
    run_name: str | None = None
    """The name of the run."""
    finish_seconds: NonNegativeFloat = 30
    """How long the last upload may take after training ends."""
