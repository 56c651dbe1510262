"""The trainers' options, for editors and type checkers.

Made from the source by `python -m tools.reference`.
"""

from collections.abc import Callable
from typing import Any, Literal

from samedevice.training import built_in

class PPO(built_in.PPO):
    """Proximal policy optimisation, for any observation and action space.

    `sd.PPO("CartPole-v1", seed=0).learn(100_000).save("runs/pole")`

    Args:
        env: A Gymnasium id, a class, function or instance, or its name as file.py:Name.
        config: A file of options: ours, RL Zoo's or ML-Agents'. Those that are given here win.
        steps: Environment steps in the whole run, over which schedules run their course.
        seed: Seed of every random stream. By default one is drawn, and stored with the run.
        init_from: Start from the weights, and in the shape, of a run, its best folder or a saved
            agent.
        device: Where to learn: auto, cpu, cuda, cuda:N or mps.
        actor_device: Where to choose actions while sampling. By default, on the learning device.
        fused: Capture acting and updates once, and replay them. False runs them in eager PyTorch.
        deterministic: On a GPU, repeat a seed's run bit for bit. False allows TF32 and faster
            kernels.
        threaded: Collect the next rollout in a thread while learning from this one.
        workers: Processes that step the environments; 0 steps them in this one.
        worker_timeout: Seconds without an answer after which a worker counts as hung.
        runners: Ray actors that step the environments and choose the actions; 0 for none.
        cpus_per_runner: CPUs that Ray reserves for a runner. A fraction lets runners share one.
        gpus_per_runner: The share of a GPU on which a runner chooses actions; 0 for the CPU.
        learners: Processes that share each minibatch, this one included. The others are Ray actors.
        ray_address: A Ray cluster to join, as HOST:PORT or auto. By default a local Ray is started.
        max_restarts: How many lost workers, runners or learners are replaced before the run stops.
        n_envs: Sub-environments. By default 8 for PPO and POCA, else 1; at least one a process.
        env_kwargs: Arguments for the environment's constructor.
        wrappers: Wrappers, innermost first: callables, names, or {name: arguments}.
        atari: Preprocess an Atari game in the standard way, and take the published defaults for it.
        autoreset: When a vector environment that does not declare it resets a finished sub-
            environment.
        capture_env: Replay the step of an environment on the GPU as a CUDA graph, together with
            acting.
        curriculum: For each parameter of the environment: a number, a sampler or a list of lessons.
        lesson: The lesson that each parameter is at, from 0. It advances as the run goes on.
        behaviors: Unity behaviours by name, each with options of its own. "*" stands for all
            others.
        teams: The agents of each PettingZoo team. By default, their names tell.
        critic_only: Keys of a Dict observation that the critic sees, and the agent never needs.
        frame_stack: How many of the latest observations the agent sees at once.
        stack_padding: What fills the stack at first: reset (the first observation), zero, or a
            vector's numbers.
        max_items: The most items of a Sequence observation, or words of a mission, during training.
        use_masking: Look for action masks and obey them.
        norm_obs: Standardise observations with running statistics, kept inside the agent.
        norm_obs_keys: Keys of a Dict observation whose numbers are standardised and clipped. By
            default, all.
        clip_obs: The largest size of a standardised observation's entries; none for no limit.
        bounded_images: Take a bounded Box of three axes for an image, also if its bounds are no
            picture's.
        norm_reward: Divide rewards by the running deviation of the discounted return.
        net_arch: Widths of the hidden layers, or {pi: widths, vf: widths}. By default, chosen to
            suit.
        activation: Activation of the hidden layers: tanh, relu, elu, gelu, silu or leakyrelu.
        layer_norm: Normalise each hidden layer, and each image's features, before the activation.
        features_dim: Features that the default encoder draws from each image.
        grid_channels: Encode each image with one convolution of so many channels. By default for
            small grids.
        features_extractor: Stable-Baselines3's in place of the default encoder: nature (its CNN) or
            flatten.
        encoder: Your own encoder: an nn.Module class or factory, or its name as file.py:Name.
        memory: A recurrent layer after the encoder: lstm or gru.
        memory_size: Width of the recurrent layer.
        sequence_length: Most steps that a gradient travels back through memory.
        gamma: Discount factor. auto: 0.98, then 0.99 and 0.995 once episodes last 100 and 200
            steps.
        learning_rate: The step size. Takes a schedule. The default differs for Box actions, images
            or memory.
        optimizer: adam, adamw, rmsprop or sgd, each as in torch.optim.
        optimizer_eps: Added to the optimizer's denominator. By default 1e-5 for PPO and POCA, else
            1e-8.
        weight_decay: With adamw, weights shrink by this times the learning rate. Otherwise an L2
            penalty.
        max_grad_norm: Gradients are scaled down to this norm.
        self_play: Train teams against each other, and against snapshots of their earlier selves.
        self_play_save_steps: Steps between snapshots. By default a fiftieth of the run.
        self_play_window: How many of the latest snapshots are kept as opponents.
        self_play_swap_steps: Moves of the opponents after which another snapshot is drawn.
        self_play_latest_ratio: The share of games against the latest policy, in which every team
            learns.
        initial_elo: The Elo rating of the untrained policy.
        curiosity: Add a reward for surprise: rnd, icm or rnd+icm.
        curiosity_coef: Weight of that reward, which has a deviation of about 1. Takes a schedule.
        curiosity_arch: Widths of the hidden layers of its networks.
        curiosity_learning_rate: Their step size. Takes a schedule.
        out: Folder for checkpoints, logs and the best agent.
        progress: Show progress on standard error.
        rerun: If out holds a run, move that to OUT-old-N and start anew. By default only in a
            notebook.
        track: Also log to Weights & Biases (wandb) or to MLflow (mlflow).
        stop_at_return: Stop once an evaluation, or the mean of the last 100 episodes, reaches this
            return.
        stop_patience: Stop after this many evaluations in a row without a new best.
        eval_every: Steps between evaluations; 0 for none. By default a tenth of a run that has a
            folder.
        eval_env: The environment to evaluate in. By default, a further one made as the training's
            is.
        eval_episodes: Episodes in each evaluation.
        checkpoint_every: Steps between checkpoints. By default, one every two minutes.
        keep_checkpoints: How many of the latest checkpoints are kept.
        env_replay: How a resumed run rebuilds episodes in progress: from np_random, from a seed, or
            not.
        env_replay_limit: Longest episode, in steps, that a resumed run rebuilds.
        demos: Demonstrations: a Minari dataset, by folder or id, or a Unity .demo file or folder.
        imitation: How to learn from them: gail, bc for behavioural cloning, or gail+bc.
        env_reward: Weight of the environment's own reward beside imitation; 0 ignores it.
        gail_coef: Weight of GAIL's reward.
        use_actions: Let GAIL's discriminator see actions as well as observations.
        use_vail: Give the discriminator a variational bottleneck.
        gradient_penalty: Weight of the discriminator's squared gradient between expert and policy
            transitions.
        discriminator_arch: Widths of the discriminator's hidden layers.
        discriminator_learning_rate: The discriminator's step size. Takes a schedule.
        discriminator_steps: The discriminator's gradient steps in each iteration.
        bc_steps: Gradient steps of cloning before the first step in the environment.
        bc_learning_rate: The step size of those.
        bc_coef: Weight of the cloning loss beside the algorithm's own. lin_X fades it out.
        n_steps: Steps of each environment in a rollout. By default 256 for Box actions, fewer if
            many.
        batch_size: Steps in a minibatch. With many environments, by default at least 1/16 of a
            rollout.
        n_epochs: Passes over each rollout.
        use_sde: Explore smoothly, with noise that is a function of the state (gSDE). For Box
            actions.
        sde_sample_freq: Steps after which gSDE draws a new function; -1 for once between two
            updates.
        gae_lambda: Trades bias (0) for variance (1). With memory or several branches, 0.8 by
            default.
        clip_range: How far from 1 the probability ratio can still earn a gain. Takes a schedule.
        clip_range_vf: How far a value can move from its estimate in the rollout. Takes a schedule.
        clip_reward: The largest size of a normalised reward. Rare large ones then count for too
            little.
        normalize_advantage: Standardise the advantages.
        advantage_scope: Over what. By minibatch, as in Stable-Baselines3, rare large losses count
            for too little.
        ent_coef: Weight of the entropy bonus. Takes a schedule. With continuous actions, 0 by
            default.
        average_entropy: Divide ent_coef among the controls of a Box action, as ML-Agents does.
        vf_coef: Weight of the value loss.
        target_kl: An update stops after an epoch whose KL divergence exceeds 1.5 times this.
        kl_coef: First weight of the adaptive KL penalty; 0 for no penalty.
        kl_target: The KL divergence that the penalty's weight adapts towards.
        ortho_init: Start from orthogonal weights and a nearly uniform policy, and not as PyTorch
            does.
        log_std_init: First log deviation of Box actions. With gSDE, -2 by default.
        log_std_units: Of log_std_init: scaled, with the bounds mapped to ±1, or env, as in Stable-
            Baselines3.
        critic_memory: With memory, give the critic a recurrent layer of its own.
    """

    def __init__(
        self,
        env: Any,
        *,
        config: Any = None,
        steps: int | str | None = None,
        seed: int | str | None = None,
        init_from: Any = None,
        device: Any = "auto",
        actor_device: Any = None,
        fused: bool = True,
        deterministic: bool = True,
        threaded: bool = False,
        workers: int | str = 0,
        worker_timeout: float | str = 120.0,
        runners: int | str = 0,
        cpus_per_runner: float | str = 1.0,
        gpus_per_runner: float | str = 0.0,
        learners: int | str = 1,
        ray_address: str | None = None,
        max_restarts: int | str = 3,
        n_envs: int | str | None = None,
        env_kwargs: Any = {},
        wrappers: Any = [],
        atari: bool = False,
        autoreset: Literal["same_step", "next_step", "disabled"] | None = None,
        capture_env: bool = False,
        curriculum: Any = {},
        lesson: Any = {},
        behaviors: Any = {},
        teams: Any = {},
        critic_only: Any = [],
        frame_stack: int | str = 1,
        stack_padding: Any = "reset",
        max_items: int | str = 32,
        use_masking: bool = True,
        norm_obs: bool = True,
        norm_obs_keys: Any = None,
        clip_obs: float | str | None = 10.0,
        bounded_images: bool = False,
        norm_reward: bool = True,
        net_arch: Any = None,
        activation: Any = "tanh",
        layer_norm: bool = False,
        features_dim: int | str = 256,
        grid_channels: int | str | None = None,
        features_extractor: Literal["nature", "flatten"] | None = None,
        encoder: Any = None,
        memory: Literal["lstm", "gru"] | None = None,
        memory_size: int | str = 64,
        sequence_length: int | str = 16,
        gamma: float | str = "auto",
        learning_rate: float | str | Callable[[float], float] = "lin_2e-3_to_1e-4_by_150k",
        optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] = "adam",
        optimizer_eps: float | str | None = None,
        weight_decay: float | str = 0.0,
        max_grad_norm: float | str | None = 0.5,
        self_play: bool = False,
        self_play_save_steps: int | str | None = None,
        self_play_window: int | str = 10,
        self_play_swap_steps: int | str = 2000,
        self_play_latest_ratio: float | str = 0.5,
        initial_elo: float | str = 1200.0,
        curiosity: Literal["rnd", "icm", "rnd+icm"] | None = None,
        curiosity_coef: float | str | Callable[[float], float] = 0.1,
        curiosity_arch: Any = [64],
        curiosity_learning_rate: float | str | Callable[[float], float] = 0.003,
        out: Any = None,
        progress: bool = True,
        rerun: bool | None = None,
        track: Literal["wandb", "mlflow"] | None = None,
        stop_at_return: float | str | None = None,
        stop_patience: int | str | None = None,
        eval_every: int | str | None = None,
        eval_env: Any = None,
        eval_episodes: int | str = 5,
        checkpoint_every: int | str | None = None,
        keep_checkpoints: int | str = 3,
        env_replay: Literal["rng", "seed", "off"] = "rng",
        env_replay_limit: int | str = 10000,
        demos: Any = None,
        imitation: Literal["gail", "bc", "gail+bc"] | None = None,
        env_reward: float | str = 1.0,
        gail_coef: float | str = 1.0,
        use_actions: bool = True,
        use_vail: bool = False,
        gradient_penalty: float | str = 0.1,
        discriminator_arch: Any = [64, 64],
        discriminator_learning_rate: float | str | Callable[[float], float] = 0.001,
        discriminator_steps: int | str = 16,
        bc_steps: int | str = 1000,
        bc_learning_rate: float | str = 0.003,
        bc_coef: float | str | Callable[[float], float] = "lin_1.0",
        n_steps: int | str = 128,
        batch_size: int | str = 128,
        n_epochs: int | str = 10,
        use_sde: bool = False,
        sde_sample_freq: int | str = -1,
        gae_lambda: float | str = 0.95,
        clip_range: float | str | Callable[[float], float] = 0.2,
        clip_range_vf: float | str | Callable[[float], float] | None = None,
        clip_reward: float | str | None = None,
        normalize_advantage: bool = True,
        advantage_scope: Literal["rollout", "minibatch"] = "rollout",
        ent_coef: float | str | Callable[[float], float] = 0.01,
        average_entropy: bool = False,
        vf_coef: float | str = 0.5,
        target_kl: float | str | None = None,
        kl_coef: float | str = 0.0,
        kl_target: float | str = 0.01,
        ortho_init: bool = True,
        log_std_init: float | str = 0.0,
        log_std_units: Literal["scaled", "env"] = "scaled",
        critic_memory: bool = False,
    ) -> None: ...

class DQN(built_in.DQN):
    """Deep Q-learning, for discrete actions: double and dueling by default.

    Args:
        env: A Gymnasium id, a class, function or instance, or its name as file.py:Name.
        config: A file of options: ours, RL Zoo's or ML-Agents'. Those that are given here win.
        steps: Environment steps in the whole run, over which schedules run their course.
        seed: Seed of every random stream. By default one is drawn, and stored with the run.
        init_from: Start from the weights, and in the shape, of a run, its best folder or a saved
            agent.
        device: Where to learn: auto, cpu, cuda, cuda:N or mps.
        actor_device: Where to choose actions while sampling. By default, on the learning device.
        fused: Capture acting and updates once, and replay them. False runs them in eager PyTorch.
        deterministic: On a GPU, repeat a seed's run bit for bit. False allows TF32 and faster
            kernels.
        threaded: Collect the next rollout in a thread while learning from this one.
        workers: Processes that step the environments; 0 steps them in this one.
        worker_timeout: Seconds without an answer after which a worker counts as hung.
        runners: Ray actors that step the environments and choose the actions; 0 for none.
        cpus_per_runner: CPUs that Ray reserves for a runner. A fraction lets runners share one.
        gpus_per_runner: The share of a GPU on which a runner chooses actions; 0 for the CPU.
        learners: Processes that share each minibatch, this one included. The others are Ray actors.
        ray_address: A Ray cluster to join, as HOST:PORT or auto. By default a local Ray is started.
        max_restarts: How many lost workers, runners or learners are replaced before the run stops.
        n_envs: Sub-environments. By default 8 for PPO and POCA, else 1; at least one a process.
        env_kwargs: Arguments for the environment's constructor.
        wrappers: Wrappers, innermost first: callables, names, or {name: arguments}.
        atari: Preprocess an Atari game in the standard way, and take the published defaults for it.
        autoreset: When a vector environment that does not declare it resets a finished sub-
            environment.
        capture_env: Replay the step of an environment on the GPU as a CUDA graph, together with
            acting.
        curriculum: For each parameter of the environment: a number, a sampler or a list of lessons.
        lesson: The lesson that each parameter is at, from 0. It advances as the run goes on.
        behaviors: Unity behaviours by name, each with options of its own. "*" stands for all
            others.
        teams: The agents of each PettingZoo team. By default, their names tell.
        critic_only: Keys of a Dict observation that the critic sees, and the agent never needs.
        frame_stack: How many of the latest observations the agent sees at once.
        stack_padding: What fills the stack at first: reset (the first observation), zero, or a
            vector's numbers.
        max_items: The most items of a Sequence observation, or words of a mission, during training.
        use_masking: Look for action masks and obey them.
        norm_obs: Standardise observations with running statistics, kept inside the agent.
        norm_obs_keys: Keys of a Dict observation whose numbers are standardised and clipped. By
            default, all.
        clip_obs: The largest size of a standardised observation's entries; none for no limit.
        bounded_images: Take a bounded Box of three axes for an image, also if its bounds are no
            picture's.
        norm_reward: Divide rewards by the running deviation of the discounted return.
        net_arch: Widths of the hidden layers, or {pi: widths, vf: widths}. By default, chosen to
            suit.
        activation: Activation of the hidden layers: tanh, relu, elu, gelu, silu or leakyrelu.
        layer_norm: Normalise each hidden layer, and each image's features, before the activation.
        features_dim: Features that the default encoder draws from each image.
        grid_channels: Encode each image with one convolution of so many channels. By default for
            small grids.
        features_extractor: Stable-Baselines3's in place of the default encoder: nature (its CNN) or
            flatten.
        encoder: Your own encoder: an nn.Module class or factory, or its name as file.py:Name.
        memory: A recurrent layer after the encoder: lstm or gru.
        memory_size: Width of the recurrent layer.
        sequence_length: Most steps that a gradient travels back through memory.
        gamma: Discount factor.
        learning_rate: The step size: a number, lin_X to fall from X to 0, or a function of
            remaining progress.
        optimizer: adam, adamw, rmsprop or sgd, each as in torch.optim.
        optimizer_eps: Added to the optimizer's denominator. By default 1e-5 for PPO and POCA, else
            1e-8.
        weight_decay: With adamw, weights shrink by this times the learning rate. Otherwise an L2
            penalty.
        max_grad_norm: Gradients are scaled down to this norm.
        self_play: Train teams against each other, and against snapshots of their earlier selves.
        self_play_save_steps: Steps between snapshots. By default a fiftieth of the run.
        self_play_window: How many of the latest snapshots are kept as opponents.
        self_play_swap_steps: Moves of the opponents after which another snapshot is drawn.
        self_play_latest_ratio: The share of games against the latest policy, in which every team
            learns.
        initial_elo: The Elo rating of the untrained policy.
        curiosity: Add a reward for surprise: rnd, icm or rnd+icm.
        curiosity_coef: Weight of that reward, which has a deviation of about 1. Takes a schedule.
        curiosity_arch: Widths of the hidden layers of its networks.
        curiosity_learning_rate: Their step size. Takes a schedule.
        out: Folder for checkpoints, logs and the best agent.
        progress: Show progress on standard error.
        rerun: If out holds a run, move that to OUT-old-N and start anew. By default only in a
            notebook.
        track: Also log to Weights & Biases (wandb) or to MLflow (mlflow).
        stop_at_return: Stop once an evaluation, or the mean of the last 100 episodes, reaches this
            return.
        stop_patience: Stop after this many evaluations in a row without a new best.
        eval_every: Steps between evaluations; 0 for none. By default a tenth of a run that has a
            folder.
        eval_env: The environment to evaluate in. By default, a further one made as the training's
            is.
        eval_episodes: Episodes in each evaluation.
        checkpoint_every: Steps between checkpoints. By default, one every two minutes.
        keep_checkpoints: How many of the latest checkpoints are kept.
        env_replay: How a resumed run rebuilds episodes in progress: from np_random, from a seed, or
            not.
        env_replay_limit: Longest episode, in steps, that a resumed run rebuilds.
        buffer_size: Steps that the replay buffer holds. By default a million, or what fits in 2
            GiB.
        buffer_device: Where the replay buffer lives: in host memory, or on the learning device.
        replay_from: Fill the replay buffer with a dataset, named as demos are. It takes the warm-
            up's place.
        learning_starts: Steps of random legal actions before learning begins. With replay_from, 0
            by default.
        batch_size: Steps in a minibatch.
        train_freq: Steps of each environment between updates. [N, episode] counts episodes instead.
        train_freq_unit: What train_freq counts: step, or episode for the episodes of all
            environments together.
        gradient_steps: Gradient steps in an update; -1 for one a step. auto: 1, or up to 4 in a
            short run.
        n_steps: Rewards summed before the target's estimate takes over. auto: 1 to 5, by episode
            length.
        burn_in: With memory, steps replayed before a sequence only to refresh its stored state.
        prioritized_replay: Replay steps more often the larger their last error was.
        prioritized_replay_alpha: How strongly errors count; 0 is uniform.
        prioritized_replay_beta: First strength of the correction for that bias. It rises to 1 over
            the run.
        her: Replay steps as if a goal that was reached had been the aim. For goal environments.
        n_sampled_goal: With her, how many steps get such a goal for each that keeps its own.
        goal_selection_strategy: Where in its episode that goal was reached: future, final, or
            episode for anywhere.
        exploration_initial_eps: First share of random actions.
        exploration_final_eps: Last share of random actions.
        exploration_fraction: Part of the run over which that share falls. auto: 120 episodes,
            within 0.2 and 0.4.
        td_loss: mse learns expected returns. huber, as in Stable-Baselines3, discounts rare large
            errors.
        double: Let the online network choose the action that the target network values.
        dueling: Learn a state's value apart from the actions' advantages.
        tau: Share of the way that the target network moves when it is updated.
        target_update_interval: Steps between target updates. auto: 1,000, or fewer for long
            episodes or a short run.
        exploration_repeat: While it falls, the chance to repeat the last choice. auto: 0.9, or 0 in
            short episodes.
    """

    def __init__(
        self,
        env: Any,
        *,
        config: Any = None,
        steps: int | str | None = None,
        seed: int | str | None = None,
        init_from: Any = None,
        device: Any = "auto",
        actor_device: Any = None,
        fused: bool = True,
        deterministic: bool = True,
        threaded: bool = False,
        workers: int | str = 0,
        worker_timeout: float | str = 120.0,
        runners: int | str = 0,
        cpus_per_runner: float | str = 1.0,
        gpus_per_runner: float | str = 0.0,
        learners: int | str = 1,
        ray_address: str | None = None,
        max_restarts: int | str = 3,
        n_envs: int | str | None = None,
        env_kwargs: Any = {},
        wrappers: Any = [],
        atari: bool = False,
        autoreset: Literal["same_step", "next_step", "disabled"] | None = None,
        capture_env: bool = False,
        curriculum: Any = {},
        lesson: Any = {},
        behaviors: Any = {},
        teams: Any = {},
        critic_only: Any = [],
        frame_stack: int | str = 1,
        stack_padding: Any = "reset",
        max_items: int | str = 32,
        use_masking: bool = True,
        norm_obs: bool = True,
        norm_obs_keys: Any = None,
        clip_obs: float | str | None = 10.0,
        bounded_images: bool = False,
        norm_reward: bool = True,
        net_arch: Any = None,
        activation: Any = "relu",
        layer_norm: bool = False,
        features_dim: int | str = 256,
        grid_channels: int | str | None = None,
        features_extractor: Literal["nature", "flatten"] | None = None,
        encoder: Any = None,
        memory: Literal["lstm", "gru"] | None = None,
        memory_size: int | str = 64,
        sequence_length: int | str = 16,
        gamma: float | str = 0.99,
        learning_rate: float | str | Callable[[float], float] = "lin_1e-3",
        optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] = "adam",
        optimizer_eps: float | str | None = None,
        weight_decay: float | str = 0.0,
        max_grad_norm: float | str | None = None,
        self_play: bool = False,
        self_play_save_steps: int | str | None = None,
        self_play_window: int | str = 10,
        self_play_swap_steps: int | str = 2000,
        self_play_latest_ratio: float | str = 0.5,
        initial_elo: float | str = 1200.0,
        curiosity: Literal["rnd", "icm", "rnd+icm"] | None = None,
        curiosity_coef: float | str | Callable[[float], float] = 0.1,
        curiosity_arch: Any = [64],
        curiosity_learning_rate: float | str | Callable[[float], float] = 0.003,
        out: Any = None,
        progress: bool = True,
        rerun: bool | None = None,
        track: Literal["wandb", "mlflow"] | None = None,
        stop_at_return: float | str | None = None,
        stop_patience: int | str | None = None,
        eval_every: int | str | None = None,
        eval_env: Any = None,
        eval_episodes: int | str = 5,
        checkpoint_every: int | str | None = None,
        keep_checkpoints: int | str = 3,
        env_replay: Literal["rng", "seed", "off"] = "rng",
        env_replay_limit: int | str = 10000,
        buffer_size: int | str | None = None,
        buffer_device: Literal["host", "device"] = "host",
        replay_from: Any = None,
        learning_starts: int | str = 1000,
        batch_size: int | str = 128,
        train_freq: Any = 4,
        train_freq_unit: Literal["step", "episode"] = "step",
        gradient_steps: int | str = "auto",
        n_steps: int | str = "auto",
        burn_in: int | str = 8,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float | str = 0.6,
        prioritized_replay_beta: float | str = 0.4,
        her: bool = False,
        n_sampled_goal: int | str = 4,
        goal_selection_strategy: Literal["future", "final", "episode"] = "future",
        exploration_initial_eps: float | str = 1.0,
        exploration_final_eps: float | str = 0.05,
        exploration_fraction: float | str = "auto",
        td_loss: Literal["mse", "huber"] = "mse",
        double: bool = True,
        dueling: bool = True,
        tau: float | str = 1.0,
        target_update_interval: int | str = "auto",
        exploration_repeat: float | str = "auto",
    ) -> None: ...

class SAC(built_in.SAC):
    """Soft actor-critic, for bounded continuous actions, discrete ones, or a mix.

    Args:
        env: A Gymnasium id, a class, function or instance, or its name as file.py:Name.
        config: A file of options: ours, RL Zoo's or ML-Agents'. Those that are given here win.
        steps: Environment steps in the whole run, over which schedules run their course.
        seed: Seed of every random stream. By default one is drawn, and stored with the run.
        init_from: Start from the weights, and in the shape, of a run, its best folder or a saved
            agent.
        device: Where to learn: auto, cpu, cuda, cuda:N or mps.
        actor_device: Where to choose actions while sampling. By default, on the learning device.
        fused: Capture acting and updates once, and replay them. False runs them in eager PyTorch.
        deterministic: On a GPU, repeat a seed's run bit for bit. False allows TF32 and faster
            kernels.
        threaded: Collect the next rollout in a thread while learning from this one.
        workers: Processes that step the environments; 0 steps them in this one.
        worker_timeout: Seconds without an answer after which a worker counts as hung.
        runners: Ray actors that step the environments and choose the actions; 0 for none.
        cpus_per_runner: CPUs that Ray reserves for a runner. A fraction lets runners share one.
        gpus_per_runner: The share of a GPU on which a runner chooses actions; 0 for the CPU.
        learners: Processes that share each minibatch, this one included. The others are Ray actors.
        ray_address: A Ray cluster to join, as HOST:PORT or auto. By default a local Ray is started.
        max_restarts: How many lost workers, runners or learners are replaced before the run stops.
        n_envs: Sub-environments. By default 8 for PPO and POCA, else 1; at least one a process.
        env_kwargs: Arguments for the environment's constructor.
        wrappers: Wrappers, innermost first: callables, names, or {name: arguments}.
        atari: Preprocess an Atari game in the standard way, and take the published defaults for it.
        autoreset: When a vector environment that does not declare it resets a finished sub-
            environment.
        capture_env: Replay the step of an environment on the GPU as a CUDA graph, together with
            acting.
        curriculum: For each parameter of the environment: a number, a sampler or a list of lessons.
        lesson: The lesson that each parameter is at, from 0. It advances as the run goes on.
        behaviors: Unity behaviours by name, each with options of its own. "*" stands for all
            others.
        teams: The agents of each PettingZoo team. By default, their names tell.
        critic_only: Keys of a Dict observation that the critic sees, and the agent never needs.
        frame_stack: How many of the latest observations the agent sees at once.
        stack_padding: What fills the stack at first: reset (the first observation), zero, or a
            vector's numbers.
        max_items: The most items of a Sequence observation, or words of a mission, during training.
        use_masking: Look for action masks and obey them.
        norm_obs: Standardise observations with running statistics, kept inside the agent.
        norm_obs_keys: Keys of a Dict observation whose numbers are standardised and clipped. By
            default, all.
        clip_obs: The largest size of a standardised observation's entries; none for no limit.
        bounded_images: Take a bounded Box of three axes for an image, also if its bounds are no
            picture's.
        norm_reward: Divide rewards by the running mean size of those that are not 0.
        net_arch: Widths of the hidden layers, or {pi: widths, vf: widths}. By default, chosen to
            suit.
        activation: Activation of the hidden layers: tanh, relu, elu, gelu, silu or leakyrelu.
        layer_norm: Normalise each hidden layer, and each image's features, before the activation.
        features_dim: Features that the default encoder draws from each image.
        grid_channels: Encode each image with one convolution of so many channels. By default for
            small grids.
        features_extractor: Stable-Baselines3's in place of the default encoder: nature (its CNN) or
            flatten.
        encoder: Your own encoder: an nn.Module class or factory, or its name as file.py:Name.
        memory: A recurrent layer after the encoder: lstm or gru.
        memory_size: Width of the recurrent layer.
        sequence_length: Most steps that a gradient travels back through memory.
        gamma: Discount factor.
        learning_rate: The step size: a number, lin_X to fall from X to 0, or a function of
            remaining progress.
        optimizer: adam, adamw, rmsprop or sgd, each as in torch.optim.
        optimizer_eps: Added to the optimizer's denominator. By default 1e-5 for PPO and POCA, else
            1e-8.
        weight_decay: With adamw, weights shrink by this times the learning rate. Otherwise an L2
            penalty.
        max_grad_norm: Gradients are scaled down to this norm.
        self_play: Train teams against each other, and against snapshots of their earlier selves.
        self_play_save_steps: Steps between snapshots. By default a fiftieth of the run.
        self_play_window: How many of the latest snapshots are kept as opponents.
        self_play_swap_steps: Moves of the opponents after which another snapshot is drawn.
        self_play_latest_ratio: The share of games against the latest policy, in which every team
            learns.
        initial_elo: The Elo rating of the untrained policy.
        curiosity: Add a reward for surprise: rnd, icm or rnd+icm.
        curiosity_coef: Weight of that reward, which has a deviation of about 1. Takes a schedule.
        curiosity_arch: Widths of the hidden layers of its networks.
        curiosity_learning_rate: Their step size. Takes a schedule.
        out: Folder for checkpoints, logs and the best agent.
        progress: Show progress on standard error.
        rerun: If out holds a run, move that to OUT-old-N and start anew. By default only in a
            notebook.
        track: Also log to Weights & Biases (wandb) or to MLflow (mlflow).
        stop_at_return: Stop once an evaluation, or the mean of the last 100 episodes, reaches this
            return.
        stop_patience: Stop after this many evaluations in a row without a new best.
        eval_every: Steps between evaluations; 0 for none. By default a tenth of a run that has a
            folder.
        eval_env: The environment to evaluate in. By default, a further one made as the training's
            is.
        eval_episodes: Episodes in each evaluation.
        checkpoint_every: Steps between checkpoints. By default, one every two minutes.
        keep_checkpoints: How many of the latest checkpoints are kept.
        env_replay: How a resumed run rebuilds episodes in progress: from np_random, from a seed, or
            not.
        env_replay_limit: Longest episode, in steps, that a resumed run rebuilds.
        use_sde: Explore smoothly, with noise that is a function of the state (gSDE). For Box
            actions.
        sde_sample_freq: Steps after which gSDE draws a new function; -1 for once between two
            updates.
        demos: Demonstrations: a Minari dataset, by folder or id, or a Unity .demo file or folder.
        imitation: How to learn from them: gail, bc for behavioural cloning, or gail+bc.
        env_reward: Weight of the environment's own reward beside imitation; 0 ignores it.
        gail_coef: Weight of GAIL's reward.
        use_actions: Let GAIL's discriminator see actions as well as observations.
        use_vail: Give the discriminator a variational bottleneck.
        gradient_penalty: Weight of the discriminator's squared gradient between expert and policy
            transitions.
        discriminator_arch: Widths of the discriminator's hidden layers.
        discriminator_learning_rate: The discriminator's step size. Takes a schedule.
        discriminator_steps: The discriminator's gradient steps in each iteration.
        bc_steps: Gradient steps of cloning before the first step in the environment.
        bc_learning_rate: The step size of those.
        bc_coef: Weight of the cloning loss beside the algorithm's own. lin_X fades it out.
        buffer_size: Steps that the replay buffer holds. By default a million, or what fits in 2
            GiB.
        buffer_device: Where the replay buffer lives: in host memory, or on the learning device.
        replay_from: Fill the replay buffer with a dataset, named as demos are. It takes the warm-
            up's place.
        learning_starts: Steps of random legal actions before learning begins. With replay_from, 0
            by default.
        batch_size: Steps in a minibatch.
        train_freq: Steps of each environment between updates. [N, episode] counts episodes instead.
        train_freq_unit: What train_freq counts: step, or episode for the episodes of all
            environments together.
        gradient_steps: Gradient steps in an update; -1 for one for each step collected.
        n_steps: Rewards summed before the target's estimate takes over.
        burn_in: With memory, steps replayed before a sequence only to refresh its stored state.
        prioritized_replay: Replay steps more often the larger their last error was.
        prioritized_replay_alpha: How strongly errors count; 0 is uniform.
        prioritized_replay_beta: First strength of the correction for that bias. It rises to 1 over
            the run.
        her: Replay steps as if a goal that was reached had been the aim. For goal environments.
        n_sampled_goal: With her, how many steps get such a goal for each that keeps its own.
        goal_selection_strategy: Where in its episode that goal was reached: future, final, or
            episode for anywhere.
        n_critics: How many critics are trained side by side.
        tau: Share of the way that the target networks move when they are updated.
        ent_coef: The temperature: a number, or auto_X to learn it, starting from X.
        target_entropy: What a learned temperature aims at. auto: -1 a control, and 0.3 log(legal
            choices).
        use_sde_at_warmup: With gSDE, explore by it before learning_starts too, in place of uniform
            actions.
        log_std_init: With gSDE, the first log deviation of the noise's weights.
        noise_correlation: Of a control's noise with its last, in the warm-up too. By default only
            for up to three.
        target_update_interval: Gradient steps between updates of the target networks.
    """

    def __init__(
        self,
        env: Any,
        *,
        config: Any = None,
        steps: int | str | None = None,
        seed: int | str | None = None,
        init_from: Any = None,
        device: Any = "auto",
        actor_device: Any = None,
        fused: bool = True,
        deterministic: bool = True,
        threaded: bool = False,
        workers: int | str = 0,
        worker_timeout: float | str = 120.0,
        runners: int | str = 0,
        cpus_per_runner: float | str = 1.0,
        gpus_per_runner: float | str = 0.0,
        learners: int | str = 1,
        ray_address: str | None = None,
        max_restarts: int | str = 3,
        n_envs: int | str | None = None,
        env_kwargs: Any = {},
        wrappers: Any = [],
        atari: bool = False,
        autoreset: Literal["same_step", "next_step", "disabled"] | None = None,
        capture_env: bool = False,
        curriculum: Any = {},
        lesson: Any = {},
        behaviors: Any = {},
        teams: Any = {},
        critic_only: Any = [],
        frame_stack: int | str = 1,
        stack_padding: Any = "reset",
        max_items: int | str = 32,
        use_masking: bool = True,
        norm_obs: bool = True,
        norm_obs_keys: Any = None,
        clip_obs: float | str | None = 10.0,
        bounded_images: bool = False,
        norm_reward: bool = True,
        net_arch: Any = None,
        activation: Any = "relu",
        layer_norm: bool = False,
        features_dim: int | str = 256,
        grid_channels: int | str | None = None,
        features_extractor: Literal["nature", "flatten"] | None = None,
        encoder: Any = None,
        memory: Literal["lstm", "gru"] | None = None,
        memory_size: int | str = 64,
        sequence_length: int | str = 16,
        gamma: float | str = 0.99,
        learning_rate: float | str | Callable[[float], float] = 0.001,
        optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] = "adam",
        optimizer_eps: float | str | None = None,
        weight_decay: float | str = 0.0,
        max_grad_norm: float | str | None = None,
        self_play: bool = False,
        self_play_save_steps: int | str | None = None,
        self_play_window: int | str = 10,
        self_play_swap_steps: int | str = 2000,
        self_play_latest_ratio: float | str = 0.5,
        initial_elo: float | str = 1200.0,
        curiosity: Literal["rnd", "icm", "rnd+icm"] | None = None,
        curiosity_coef: float | str | Callable[[float], float] = 0.1,
        curiosity_arch: Any = [64],
        curiosity_learning_rate: float | str | Callable[[float], float] = 0.003,
        out: Any = None,
        progress: bool = True,
        rerun: bool | None = None,
        track: Literal["wandb", "mlflow"] | None = None,
        stop_at_return: float | str | None = None,
        stop_patience: int | str | None = None,
        eval_every: int | str | None = None,
        eval_env: Any = None,
        eval_episodes: int | str = 5,
        checkpoint_every: int | str | None = None,
        keep_checkpoints: int | str = 3,
        env_replay: Literal["rng", "seed", "off"] = "rng",
        env_replay_limit: int | str = 10000,
        use_sde: bool = False,
        sde_sample_freq: int | str = -1,
        demos: Any = None,
        imitation: Literal["gail", "bc", "gail+bc"] | None = None,
        env_reward: float | str = 1.0,
        gail_coef: float | str = 1.0,
        use_actions: bool = True,
        use_vail: bool = False,
        gradient_penalty: float | str = 0.1,
        discriminator_arch: Any = [64, 64],
        discriminator_learning_rate: float | str | Callable[[float], float] = 0.001,
        discriminator_steps: int | str = 16,
        bc_steps: int | str = 1000,
        bc_learning_rate: float | str = 0.003,
        bc_coef: float | str | Callable[[float], float] = "lin_1.0",
        buffer_size: int | str | None = None,
        buffer_device: Literal["host", "device"] = "host",
        replay_from: Any = None,
        learning_starts: int | str = 1000,
        batch_size: int | str = 256,
        train_freq: Any = 1,
        train_freq_unit: Literal["step", "episode"] = "step",
        gradient_steps: int | str = 1,
        n_steps: int | str = 1,
        burn_in: int | str = 8,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float | str = 0.6,
        prioritized_replay_beta: float | str = 0.4,
        her: bool = False,
        n_sampled_goal: int | str = 4,
        goal_selection_strategy: Literal["future", "final", "episode"] = "future",
        n_critics: int | str = 2,
        tau: float | str = 0.005,
        ent_coef: float | str = "auto_0.1",
        target_entropy: float | str = "auto",
        use_sde_at_warmup: bool = False,
        log_std_init: float | str = -3.0,
        noise_correlation: float | str = 0.0,
        target_update_interval: int | str = 1,
    ) -> None: ...

class TD3(built_in.TD3):
    """Twin delayed DDPG, for bounded continuous actions.

    Args:
        env: A Gymnasium id, a class, function or instance, or its name as file.py:Name.
        config: A file of options: ours, RL Zoo's or ML-Agents'. Those that are given here win.
        steps: Environment steps in the whole run, over which schedules run their course.
        seed: Seed of every random stream. By default one is drawn, and stored with the run.
        init_from: Start from the weights, and in the shape, of a run, its best folder or a saved
            agent.
        device: Where to learn: auto, cpu, cuda, cuda:N or mps.
        actor_device: Where to choose actions while sampling. By default, on the learning device.
        fused: Capture acting and updates once, and replay them. False runs them in eager PyTorch.
        deterministic: On a GPU, repeat a seed's run bit for bit. False allows TF32 and faster
            kernels.
        threaded: Collect the next rollout in a thread while learning from this one.
        workers: Processes that step the environments; 0 steps them in this one.
        worker_timeout: Seconds without an answer after which a worker counts as hung.
        runners: Ray actors that step the environments and choose the actions; 0 for none.
        cpus_per_runner: CPUs that Ray reserves for a runner. A fraction lets runners share one.
        gpus_per_runner: The share of a GPU on which a runner chooses actions; 0 for the CPU.
        learners: Processes that share each minibatch, this one included. The others are Ray actors.
        ray_address: A Ray cluster to join, as HOST:PORT or auto. By default a local Ray is started.
        max_restarts: How many lost workers, runners or learners are replaced before the run stops.
        n_envs: Sub-environments. By default 8 for PPO and POCA, else 1; at least one a process.
        env_kwargs: Arguments for the environment's constructor.
        wrappers: Wrappers, innermost first: callables, names, or {name: arguments}.
        atari: Preprocess an Atari game in the standard way, and take the published defaults for it.
        autoreset: When a vector environment that does not declare it resets a finished sub-
            environment.
        capture_env: Replay the step of an environment on the GPU as a CUDA graph, together with
            acting.
        curriculum: For each parameter of the environment: a number, a sampler or a list of lessons.
        lesson: The lesson that each parameter is at, from 0. It advances as the run goes on.
        behaviors: Unity behaviours by name, each with options of its own. "*" stands for all
            others.
        teams: The agents of each PettingZoo team. By default, their names tell.
        critic_only: Keys of a Dict observation that the critic sees, and the agent never needs.
        frame_stack: How many of the latest observations the agent sees at once.
        stack_padding: What fills the stack at first: reset (the first observation), zero, or a
            vector's numbers.
        max_items: The most items of a Sequence observation, or words of a mission, during training.
        use_masking: Look for action masks and obey them.
        norm_obs: Standardise observations with running statistics, kept inside the agent.
        norm_obs_keys: Keys of a Dict observation whose numbers are standardised and clipped. By
            default, all.
        clip_obs: The largest size of a standardised observation's entries; none for no limit.
        bounded_images: Take a bounded Box of three axes for an image, also if its bounds are no
            picture's.
        norm_reward: Divide rewards by the running mean size of those that are not 0.
        net_arch: Widths of the hidden layers, or {pi: widths, vf: widths}. By default, chosen to
            suit.
        activation: Activation of the hidden layers: tanh, relu, elu, gelu, silu or leakyrelu.
        layer_norm: Normalise each hidden layer, and each image's features, before the activation.
        features_dim: Features that the default encoder draws from each image.
        grid_channels: Encode each image with one convolution of so many channels. By default for
            small grids.
        features_extractor: Stable-Baselines3's in place of the default encoder: nature (its CNN) or
            flatten.
        encoder: Your own encoder: an nn.Module class or factory, or its name as file.py:Name.
        memory: A recurrent layer after the encoder: lstm or gru.
        memory_size: Width of the recurrent layer.
        sequence_length: Most steps that a gradient travels back through memory.
        gamma: Discount factor.
        learning_rate: The step size: a number, lin_X to fall from X to 0, or a function of
            remaining progress.
        optimizer: adam, adamw, rmsprop or sgd, each as in torch.optim.
        optimizer_eps: Added to the optimizer's denominator. By default 1e-5 for PPO and POCA, else
            1e-8.
        weight_decay: With adamw, weights shrink by this times the learning rate. Otherwise an L2
            penalty.
        max_grad_norm: Gradients are scaled down to this norm.
        self_play: Train teams against each other, and against snapshots of their earlier selves.
        self_play_save_steps: Steps between snapshots. By default a fiftieth of the run.
        self_play_window: How many of the latest snapshots are kept as opponents.
        self_play_swap_steps: Moves of the opponents after which another snapshot is drawn.
        self_play_latest_ratio: The share of games against the latest policy, in which every team
            learns.
        initial_elo: The Elo rating of the untrained policy.
        curiosity: Add a reward for surprise: rnd, icm or rnd+icm.
        curiosity_coef: Weight of that reward, which has a deviation of about 1. Takes a schedule.
        curiosity_arch: Widths of the hidden layers of its networks.
        curiosity_learning_rate: Their step size. Takes a schedule.
        out: Folder for checkpoints, logs and the best agent.
        progress: Show progress on standard error.
        rerun: If out holds a run, move that to OUT-old-N and start anew. By default only in a
            notebook.
        track: Also log to Weights & Biases (wandb) or to MLflow (mlflow).
        stop_at_return: Stop once an evaluation, or the mean of the last 100 episodes, reaches this
            return.
        stop_patience: Stop after this many evaluations in a row without a new best.
        eval_every: Steps between evaluations; 0 for none. By default a tenth of a run that has a
            folder.
        eval_env: The environment to evaluate in. By default, a further one made as the training's
            is.
        eval_episodes: Episodes in each evaluation.
        checkpoint_every: Steps between checkpoints. By default, one every two minutes.
        keep_checkpoints: How many of the latest checkpoints are kept.
        env_replay: How a resumed run rebuilds episodes in progress: from np_random, from a seed, or
            not.
        env_replay_limit: Longest episode, in steps, that a resumed run rebuilds.
        demos: Demonstrations: a Minari dataset, by folder or id, or a Unity .demo file or folder.
        imitation: How to learn from them: gail, bc for behavioural cloning, or gail+bc.
        env_reward: Weight of the environment's own reward beside imitation; 0 ignores it.
        gail_coef: Weight of GAIL's reward.
        use_actions: Let GAIL's discriminator see actions as well as observations.
        use_vail: Give the discriminator a variational bottleneck.
        gradient_penalty: Weight of the discriminator's squared gradient between expert and policy
            transitions.
        discriminator_arch: Widths of the discriminator's hidden layers.
        discriminator_learning_rate: The discriminator's step size. Takes a schedule.
        discriminator_steps: The discriminator's gradient steps in each iteration.
        bc_steps: Gradient steps of cloning before the first step in the environment.
        bc_learning_rate: The step size of those.
        bc_coef: Weight of the cloning loss beside the algorithm's own. lin_X fades it out.
        buffer_size: Steps that the replay buffer holds. By default a million, or what fits in 2
            GiB.
        buffer_device: Where the replay buffer lives: in host memory, or on the learning device.
        replay_from: Fill the replay buffer with a dataset, named as demos are. It takes the warm-
            up's place.
        learning_starts: Steps of random legal actions before learning begins. With replay_from, 0
            by default.
        batch_size: Steps in a minibatch.
        train_freq: Steps of each environment between updates. [N, episode] counts episodes instead.
        train_freq_unit: What train_freq counts: step, or episode for the episodes of all
            environments together.
        gradient_steps: Gradient steps in an update; -1 for one for each step collected.
        n_steps: Rewards summed before the target's estimate takes over.
        burn_in: With memory, steps replayed before a sequence only to refresh its stored state.
        prioritized_replay: Replay steps more often the larger their last error was.
        prioritized_replay_alpha: How strongly errors count; 0 is uniform.
        prioritized_replay_beta: First strength of the correction for that bias. It rises to 1 over
            the run.
        her: Replay steps as if a goal that was reached had been the aim. For goal environments.
        n_sampled_goal: With her, how many steps get such a goal for each that keeps its own.
        goal_selection_strategy: Where in its episode that goal was reached: future, final, or
            episode for anywhere.
        n_critics: How many critics are trained side by side.
        tau: Share of the way that the target networks move when they are updated.
        policy_delay: Gradient steps of the critics for each of the actor and of the target
            networks.
        target_policy_noise: Deviation of the noise on the target's actions, whose bounds are mapped
            to -1 and 1.
        target_noise_clip: The largest size of that noise.
        noise_type: Exploration noise: normal, or ornstein-uhlenbeck, which drifts through an
            episode.
        noise_std: Its deviation, in the same units. Takes a schedule.
    """

    def __init__(
        self,
        env: Any,
        *,
        config: Any = None,
        steps: int | str | None = None,
        seed: int | str | None = None,
        init_from: Any = None,
        device: Any = "auto",
        actor_device: Any = None,
        fused: bool = True,
        deterministic: bool = True,
        threaded: bool = False,
        workers: int | str = 0,
        worker_timeout: float | str = 120.0,
        runners: int | str = 0,
        cpus_per_runner: float | str = 1.0,
        gpus_per_runner: float | str = 0.0,
        learners: int | str = 1,
        ray_address: str | None = None,
        max_restarts: int | str = 3,
        n_envs: int | str | None = None,
        env_kwargs: Any = {},
        wrappers: Any = [],
        atari: bool = False,
        autoreset: Literal["same_step", "next_step", "disabled"] | None = None,
        capture_env: bool = False,
        curriculum: Any = {},
        lesson: Any = {},
        behaviors: Any = {},
        teams: Any = {},
        critic_only: Any = [],
        frame_stack: int | str = 1,
        stack_padding: Any = "reset",
        max_items: int | str = 32,
        use_masking: bool = True,
        norm_obs: bool = True,
        norm_obs_keys: Any = None,
        clip_obs: float | str | None = 10.0,
        bounded_images: bool = False,
        norm_reward: bool = True,
        net_arch: Any = None,
        activation: Any = "relu",
        layer_norm: bool = False,
        features_dim: int | str = 256,
        grid_channels: int | str | None = None,
        features_extractor: Literal["nature", "flatten"] | None = None,
        encoder: Any = None,
        memory: Literal["lstm", "gru"] | None = None,
        memory_size: int | str = 64,
        sequence_length: int | str = 16,
        gamma: float | str = 0.99,
        learning_rate: float | str | Callable[[float], float] = 0.001,
        optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] = "adam",
        optimizer_eps: float | str | None = None,
        weight_decay: float | str = 0.0,
        max_grad_norm: float | str | None = None,
        self_play: bool = False,
        self_play_save_steps: int | str | None = None,
        self_play_window: int | str = 10,
        self_play_swap_steps: int | str = 2000,
        self_play_latest_ratio: float | str = 0.5,
        initial_elo: float | str = 1200.0,
        curiosity: Literal["rnd", "icm", "rnd+icm"] | None = None,
        curiosity_coef: float | str | Callable[[float], float] = 0.1,
        curiosity_arch: Any = [64],
        curiosity_learning_rate: float | str | Callable[[float], float] = 0.003,
        out: Any = None,
        progress: bool = True,
        rerun: bool | None = None,
        track: Literal["wandb", "mlflow"] | None = None,
        stop_at_return: float | str | None = None,
        stop_patience: int | str | None = None,
        eval_every: int | str | None = None,
        eval_env: Any = None,
        eval_episodes: int | str = 5,
        checkpoint_every: int | str | None = None,
        keep_checkpoints: int | str = 3,
        env_replay: Literal["rng", "seed", "off"] = "rng",
        env_replay_limit: int | str = 10000,
        demos: Any = None,
        imitation: Literal["gail", "bc", "gail+bc"] | None = None,
        env_reward: float | str = 1.0,
        gail_coef: float | str = 1.0,
        use_actions: bool = True,
        use_vail: bool = False,
        gradient_penalty: float | str = 0.1,
        discriminator_arch: Any = [64, 64],
        discriminator_learning_rate: float | str | Callable[[float], float] = 0.001,
        discriminator_steps: int | str = 16,
        bc_steps: int | str = 1000,
        bc_learning_rate: float | str = 0.003,
        bc_coef: float | str | Callable[[float], float] = "lin_1.0",
        buffer_size: int | str | None = None,
        buffer_device: Literal["host", "device"] = "host",
        replay_from: Any = None,
        learning_starts: int | str = 1000,
        batch_size: int | str = 256,
        train_freq: Any = 1,
        train_freq_unit: Literal["step", "episode"] = "step",
        gradient_steps: int | str = 1,
        n_steps: int | str = 1,
        burn_in: int | str = 8,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float | str = 0.6,
        prioritized_replay_beta: float | str = 0.4,
        her: bool = False,
        n_sampled_goal: int | str = 4,
        goal_selection_strategy: Literal["future", "final", "episode"] = "future",
        n_critics: int | str = 2,
        tau: float | str = 0.005,
        policy_delay: int | str = 2,
        target_policy_noise: float | str = 0.2,
        target_noise_clip: float | str = 0.5,
        noise_type: Literal["normal", "ornstein-uhlenbeck"] = "normal",
        noise_std: float | str | Callable[[float], float] = 0.1,
    ) -> None: ...

class TQC(built_in.TQC):
    """Truncated quantile critics, for bounded continuous actions: SAC with quantiles for values.

    Args:
        env: A Gymnasium id, a class, function or instance, or its name as file.py:Name.
        config: A file of options: ours, RL Zoo's or ML-Agents'. Those that are given here win.
        steps: Environment steps in the whole run, over which schedules run their course.
        seed: Seed of every random stream. By default one is drawn, and stored with the run.
        init_from: Start from the weights, and in the shape, of a run, its best folder or a saved
            agent.
        device: Where to learn: auto, cpu, cuda, cuda:N or mps.
        actor_device: Where to choose actions while sampling. By default, on the learning device.
        fused: Capture acting and updates once, and replay them. False runs them in eager PyTorch.
        deterministic: On a GPU, repeat a seed's run bit for bit. False allows TF32 and faster
            kernels.
        threaded: Collect the next rollout in a thread while learning from this one.
        workers: Processes that step the environments; 0 steps them in this one.
        worker_timeout: Seconds without an answer after which a worker counts as hung.
        runners: Ray actors that step the environments and choose the actions; 0 for none.
        cpus_per_runner: CPUs that Ray reserves for a runner. A fraction lets runners share one.
        gpus_per_runner: The share of a GPU on which a runner chooses actions; 0 for the CPU.
        learners: Processes that share each minibatch, this one included. The others are Ray actors.
        ray_address: A Ray cluster to join, as HOST:PORT or auto. By default a local Ray is started.
        max_restarts: How many lost workers, runners or learners are replaced before the run stops.
        n_envs: Sub-environments. By default 8 for PPO and POCA, else 1; at least one a process.
        env_kwargs: Arguments for the environment's constructor.
        wrappers: Wrappers, innermost first: callables, names, or {name: arguments}.
        atari: Preprocess an Atari game in the standard way, and take the published defaults for it.
        autoreset: When a vector environment that does not declare it resets a finished sub-
            environment.
        capture_env: Replay the step of an environment on the GPU as a CUDA graph, together with
            acting.
        curriculum: For each parameter of the environment: a number, a sampler or a list of lessons.
        lesson: The lesson that each parameter is at, from 0. It advances as the run goes on.
        behaviors: Unity behaviours by name, each with options of its own. "*" stands for all
            others.
        teams: The agents of each PettingZoo team. By default, their names tell.
        critic_only: Keys of a Dict observation that the critic sees, and the agent never needs.
        frame_stack: How many of the latest observations the agent sees at once.
        stack_padding: What fills the stack at first: reset (the first observation), zero, or a
            vector's numbers.
        max_items: The most items of a Sequence observation, or words of a mission, during training.
        use_masking: Look for action masks and obey them.
        norm_obs: Standardise observations with running statistics, kept inside the agent.
        norm_obs_keys: Keys of a Dict observation whose numbers are standardised and clipped. By
            default, all.
        clip_obs: The largest size of a standardised observation's entries; none for no limit.
        bounded_images: Take a bounded Box of three axes for an image, also if its bounds are no
            picture's.
        norm_reward: Divide rewards by the running mean size of those that are not 0.
        net_arch: Widths of the hidden layers, or {pi: widths, vf: widths}. By default, chosen to
            suit.
        activation: Activation of the hidden layers: tanh, relu, elu, gelu, silu or leakyrelu.
        layer_norm: Normalise each hidden layer, and each image's features, before the activation.
        features_dim: Features that the default encoder draws from each image.
        grid_channels: Encode each image with one convolution of so many channels. By default for
            small grids.
        features_extractor: Stable-Baselines3's in place of the default encoder: nature (its CNN) or
            flatten.
        encoder: Your own encoder: an nn.Module class or factory, or its name as file.py:Name.
        memory: A recurrent layer after the encoder: lstm or gru.
        memory_size: Width of the recurrent layer.
        sequence_length: Most steps that a gradient travels back through memory.
        gamma: Discount factor.
        learning_rate: The step size: a number, lin_X to fall from X to 0, or a function of
            remaining progress.
        optimizer: adam, adamw, rmsprop or sgd, each as in torch.optim.
        optimizer_eps: Added to the optimizer's denominator. By default 1e-5 for PPO and POCA, else
            1e-8.
        weight_decay: With adamw, weights shrink by this times the learning rate. Otherwise an L2
            penalty.
        max_grad_norm: Gradients are scaled down to this norm.
        self_play: Train teams against each other, and against snapshots of their earlier selves.
        self_play_save_steps: Steps between snapshots. By default a fiftieth of the run.
        self_play_window: How many of the latest snapshots are kept as opponents.
        self_play_swap_steps: Moves of the opponents after which another snapshot is drawn.
        self_play_latest_ratio: The share of games against the latest policy, in which every team
            learns.
        initial_elo: The Elo rating of the untrained policy.
        curiosity: Add a reward for surprise: rnd, icm or rnd+icm.
        curiosity_coef: Weight of that reward, which has a deviation of about 1. Takes a schedule.
        curiosity_arch: Widths of the hidden layers of its networks.
        curiosity_learning_rate: Their step size. Takes a schedule.
        out: Folder for checkpoints, logs and the best agent.
        progress: Show progress on standard error.
        rerun: If out holds a run, move that to OUT-old-N and start anew. By default only in a
            notebook.
        track: Also log to Weights & Biases (wandb) or to MLflow (mlflow).
        stop_at_return: Stop once an evaluation, or the mean of the last 100 episodes, reaches this
            return.
        stop_patience: Stop after this many evaluations in a row without a new best.
        eval_every: Steps between evaluations; 0 for none. By default a tenth of a run that has a
            folder.
        eval_env: The environment to evaluate in. By default, a further one made as the training's
            is.
        eval_episodes: Episodes in each evaluation.
        checkpoint_every: Steps between checkpoints. By default, one every two minutes.
        keep_checkpoints: How many of the latest checkpoints are kept.
        env_replay: How a resumed run rebuilds episodes in progress: from np_random, from a seed, or
            not.
        env_replay_limit: Longest episode, in steps, that a resumed run rebuilds.
        use_sde: Explore smoothly, with noise that is a function of the state (gSDE). For Box
            actions.
        sde_sample_freq: Steps after which gSDE draws a new function; -1 for once between two
            updates.
        demos: Demonstrations: a Minari dataset, by folder or id, or a Unity .demo file or folder.
        imitation: How to learn from them: gail, bc for behavioural cloning, or gail+bc.
        env_reward: Weight of the environment's own reward beside imitation; 0 ignores it.
        gail_coef: Weight of GAIL's reward.
        use_actions: Let GAIL's discriminator see actions as well as observations.
        use_vail: Give the discriminator a variational bottleneck.
        gradient_penalty: Weight of the discriminator's squared gradient between expert and policy
            transitions.
        discriminator_arch: Widths of the discriminator's hidden layers.
        discriminator_learning_rate: The discriminator's step size. Takes a schedule.
        discriminator_steps: The discriminator's gradient steps in each iteration.
        bc_steps: Gradient steps of cloning before the first step in the environment.
        bc_learning_rate: The step size of those.
        bc_coef: Weight of the cloning loss beside the algorithm's own. lin_X fades it out.
        buffer_size: Steps that the replay buffer holds. By default a million, or what fits in 2
            GiB.
        buffer_device: Where the replay buffer lives: in host memory, or on the learning device.
        replay_from: Fill the replay buffer with a dataset, named as demos are. It takes the warm-
            up's place.
        learning_starts: Steps of random legal actions before learning begins. With replay_from, 0
            by default.
        batch_size: Steps in a minibatch.
        train_freq: Steps of each environment between updates. [N, episode] counts episodes instead.
        train_freq_unit: What train_freq counts: step, or episode for the episodes of all
            environments together.
        gradient_steps: Gradient steps in an update; -1 for one for each step collected.
        n_steps: Rewards summed before the target's estimate takes over.
        burn_in: With memory, steps replayed before a sequence only to refresh its stored state.
        prioritized_replay: Replay steps more often the larger their last error was.
        prioritized_replay_alpha: How strongly errors count; 0 is uniform.
        prioritized_replay_beta: First strength of the correction for that bias. It rises to 1 over
            the run.
        her: Replay steps as if a goal that was reached had been the aim. For goal environments.
        n_sampled_goal: With her, how many steps get such a goal for each that keeps its own.
        goal_selection_strategy: Where in its episode that goal was reached: future, final, or
            episode for anywhere.
        n_critics: How many critics are trained side by side.
        tau: Share of the way that the target networks move when they are updated.
        ent_coef: The temperature: a number, or auto_X to learn it, starting from X.
        target_entropy: What a learned temperature aims at. auto: -1 a control, and 0.3 log(legal
            choices).
        use_sde_at_warmup: With gSDE, explore by it before learning_starts too, in place of uniform
            actions.
        log_std_init: With gSDE, the first log deviation of the noise's weights.
        noise_correlation: Of a control's noise with its last, in the warm-up too. By default only
            for up to three.
        target_update_interval: Gradient steps between updates of the target networks.
        n_quantiles: Quantiles of the return that each critic learns.
        top_quantiles_to_drop_per_net: The targets leave out the highest quantiles, so many for each
            critic.
        fit_mean: Fit the quantiles' mean by its squared error, so that rare losses count in full.
    """

    def __init__(
        self,
        env: Any,
        *,
        config: Any = None,
        steps: int | str | None = None,
        seed: int | str | None = None,
        init_from: Any = None,
        device: Any = "auto",
        actor_device: Any = None,
        fused: bool = True,
        deterministic: bool = True,
        threaded: bool = False,
        workers: int | str = 0,
        worker_timeout: float | str = 120.0,
        runners: int | str = 0,
        cpus_per_runner: float | str = 1.0,
        gpus_per_runner: float | str = 0.0,
        learners: int | str = 1,
        ray_address: str | None = None,
        max_restarts: int | str = 3,
        n_envs: int | str | None = None,
        env_kwargs: Any = {},
        wrappers: Any = [],
        atari: bool = False,
        autoreset: Literal["same_step", "next_step", "disabled"] | None = None,
        capture_env: bool = False,
        curriculum: Any = {},
        lesson: Any = {},
        behaviors: Any = {},
        teams: Any = {},
        critic_only: Any = [],
        frame_stack: int | str = 1,
        stack_padding: Any = "reset",
        max_items: int | str = 32,
        use_masking: bool = True,
        norm_obs: bool = True,
        norm_obs_keys: Any = None,
        clip_obs: float | str | None = 10.0,
        bounded_images: bool = False,
        norm_reward: bool = True,
        net_arch: Any = None,
        activation: Any = "relu",
        layer_norm: bool = False,
        features_dim: int | str = 256,
        grid_channels: int | str | None = None,
        features_extractor: Literal["nature", "flatten"] | None = None,
        encoder: Any = None,
        memory: Literal["lstm", "gru"] | None = None,
        memory_size: int | str = 64,
        sequence_length: int | str = 16,
        gamma: float | str = 0.99,
        learning_rate: float | str | Callable[[float], float] = 0.001,
        optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] = "adam",
        optimizer_eps: float | str | None = None,
        weight_decay: float | str = 0.0,
        max_grad_norm: float | str | None = None,
        self_play: bool = False,
        self_play_save_steps: int | str | None = None,
        self_play_window: int | str = 10,
        self_play_swap_steps: int | str = 2000,
        self_play_latest_ratio: float | str = 0.5,
        initial_elo: float | str = 1200.0,
        curiosity: Literal["rnd", "icm", "rnd+icm"] | None = None,
        curiosity_coef: float | str | Callable[[float], float] = 0.1,
        curiosity_arch: Any = [64],
        curiosity_learning_rate: float | str | Callable[[float], float] = 0.003,
        out: Any = None,
        progress: bool = True,
        rerun: bool | None = None,
        track: Literal["wandb", "mlflow"] | None = None,
        stop_at_return: float | str | None = None,
        stop_patience: int | str | None = None,
        eval_every: int | str | None = None,
        eval_env: Any = None,
        eval_episodes: int | str = 5,
        checkpoint_every: int | str | None = None,
        keep_checkpoints: int | str = 3,
        env_replay: Literal["rng", "seed", "off"] = "rng",
        env_replay_limit: int | str = 10000,
        use_sde: bool = False,
        sde_sample_freq: int | str = -1,
        demos: Any = None,
        imitation: Literal["gail", "bc", "gail+bc"] | None = None,
        env_reward: float | str = 1.0,
        gail_coef: float | str = 1.0,
        use_actions: bool = True,
        use_vail: bool = False,
        gradient_penalty: float | str = 0.1,
        discriminator_arch: Any = [64, 64],
        discriminator_learning_rate: float | str | Callable[[float], float] = 0.001,
        discriminator_steps: int | str = 16,
        bc_steps: int | str = 1000,
        bc_learning_rate: float | str = 0.003,
        bc_coef: float | str | Callable[[float], float] = "lin_1.0",
        buffer_size: int | str | None = None,
        buffer_device: Literal["host", "device"] = "host",
        replay_from: Any = None,
        learning_starts: int | str = 1000,
        batch_size: int | str = 256,
        train_freq: Any = 1,
        train_freq_unit: Literal["step", "episode"] = "step",
        gradient_steps: int | str = 1,
        n_steps: int | str = 1,
        burn_in: int | str = 8,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float | str = 0.6,
        prioritized_replay_beta: float | str = 0.4,
        her: bool = False,
        n_sampled_goal: int | str = 4,
        goal_selection_strategy: Literal["future", "final", "episode"] = "future",
        n_critics: int | str = 2,
        tau: float | str = 0.005,
        ent_coef: float | str = "auto_0.1",
        target_entropy: float | str = "auto",
        use_sde_at_warmup: bool = False,
        log_std_init: float | str = -3.0,
        noise_correlation: float | str = 0.0,
        target_update_interval: int | str = 1,
        n_quantiles: int | str = 25,
        top_quantiles_to_drop_per_net: int | str = 2,
        fit_mean: bool = True,
    ) -> None: ...

class CrossQ(built_in.CrossQ):
    """CrossQ, for bounded continuous actions: SAC with normalised critics and no targets.

    Args:
        env: A Gymnasium id, a class, function or instance, or its name as file.py:Name.
        config: A file of options: ours, RL Zoo's or ML-Agents'. Those that are given here win.
        steps: Environment steps in the whole run, over which schedules run their course.
        seed: Seed of every random stream. By default one is drawn, and stored with the run.
        init_from: Start from the weights, and in the shape, of a run, its best folder or a saved
            agent.
        device: Where to learn: auto, cpu, cuda, cuda:N or mps.
        actor_device: Where to choose actions while sampling. By default, on the learning device.
        fused: Capture acting and updates once, and replay them. False runs them in eager PyTorch.
        deterministic: On a GPU, repeat a seed's run bit for bit. False allows TF32 and faster
            kernels.
        threaded: Collect the next rollout in a thread while learning from this one.
        workers: Processes that step the environments; 0 steps them in this one.
        worker_timeout: Seconds without an answer after which a worker counts as hung.
        runners: Ray actors that step the environments and choose the actions; 0 for none.
        cpus_per_runner: CPUs that Ray reserves for a runner. A fraction lets runners share one.
        gpus_per_runner: The share of a GPU on which a runner chooses actions; 0 for the CPU.
        learners: Processes that share each minibatch, this one included. The others are Ray actors.
        ray_address: A Ray cluster to join, as HOST:PORT or auto. By default a local Ray is started.
        max_restarts: How many lost workers, runners or learners are replaced before the run stops.
        n_envs: Sub-environments. By default 8 for PPO and POCA, else 1; at least one a process.
        env_kwargs: Arguments for the environment's constructor.
        wrappers: Wrappers, innermost first: callables, names, or {name: arguments}.
        atari: Preprocess an Atari game in the standard way, and take the published defaults for it.
        autoreset: When a vector environment that does not declare it resets a finished sub-
            environment.
        capture_env: Replay the step of an environment on the GPU as a CUDA graph, together with
            acting.
        curriculum: For each parameter of the environment: a number, a sampler or a list of lessons.
        lesson: The lesson that each parameter is at, from 0. It advances as the run goes on.
        behaviors: Unity behaviours by name, each with options of its own. "*" stands for all
            others.
        teams: The agents of each PettingZoo team. By default, their names tell.
        critic_only: Keys of a Dict observation that the critic sees, and the agent never needs.
        frame_stack: How many of the latest observations the agent sees at once.
        stack_padding: What fills the stack at first: reset (the first observation), zero, or a
            vector's numbers.
        max_items: The most items of a Sequence observation, or words of a mission, during training.
        use_masking: Look for action masks and obey them.
        norm_obs: Standardise observations with running statistics, kept inside the agent.
        norm_obs_keys: Keys of a Dict observation whose numbers are standardised and clipped. By
            default, all.
        clip_obs: The largest size of a standardised observation's entries; none for no limit.
        bounded_images: Take a bounded Box of three axes for an image, also if its bounds are no
            picture's.
        norm_reward: Divide rewards by their mean size. The atoms follow any units, so only for
            curiosity.
        net_arch: Widths of the hidden layers, or {pi: widths, vf: widths}. By default, chosen to
            suit.
        activation: Activation of the hidden layers: tanh, relu, elu, gelu, silu or leakyrelu.
        layer_norm: Normalise each hidden layer, and each image's features, before the activation.
        features_dim: Features that the default encoder draws from each image.
        grid_channels: Encode each image with one convolution of so many channels. By default for
            small grids.
        features_extractor: Stable-Baselines3's in place of the default encoder: nature (its CNN) or
            flatten.
        encoder: Your own encoder: an nn.Module class or factory, or its name as file.py:Name.
        memory: A recurrent layer after the encoder: lstm or gru.
        memory_size: Width of the recurrent layer.
        sequence_length: Most steps that a gradient travels back through memory.
        gamma: Discount factor. It is below 1, since the atoms span the largest possible return.
        learning_rate: The step size. Takes a schedule. At the published size, 3e-4 by default.
        optimizer: adam, adamw, rmsprop or sgd, each as in torch.optim.
        optimizer_eps: Added to the optimizer's denominator. By default 1e-5 for PPO and POCA, else
            1e-8.
        weight_decay: With adamw, weights shrink by this times the learning rate. Otherwise an L2
            penalty.
        max_grad_norm: Gradients are scaled down to this norm.
        self_play: Train teams against each other, and against snapshots of their earlier selves.
        self_play_save_steps: Steps between snapshots. By default a fiftieth of the run.
        self_play_window: How many of the latest snapshots are kept as opponents.
        self_play_swap_steps: Moves of the opponents after which another snapshot is drawn.
        self_play_latest_ratio: The share of games against the latest policy, in which every team
            learns.
        initial_elo: The Elo rating of the untrained policy.
        curiosity: Add a reward for surprise: rnd, icm or rnd+icm.
        curiosity_coef: Weight of that reward, which has a deviation of about 1. Takes a schedule.
        curiosity_arch: Widths of the hidden layers of its networks.
        curiosity_learning_rate: Their step size. Takes a schedule.
        out: Folder for checkpoints, logs and the best agent.
        progress: Show progress on standard error.
        rerun: If out holds a run, move that to OUT-old-N and start anew. By default only in a
            notebook.
        track: Also log to Weights & Biases (wandb) or to MLflow (mlflow).
        stop_at_return: Stop once an evaluation, or the mean of the last 100 episodes, reaches this
            return.
        stop_patience: Stop after this many evaluations in a row without a new best.
        eval_every: Steps between evaluations; 0 for none. By default a tenth of a run that has a
            folder.
        eval_env: The environment to evaluate in. By default, a further one made as the training's
            is.
        eval_episodes: Episodes in each evaluation.
        checkpoint_every: Steps between checkpoints. By default, one every two minutes.
        keep_checkpoints: How many of the latest checkpoints are kept.
        env_replay: How a resumed run rebuilds episodes in progress: from np_random, from a seed, or
            not.
        env_replay_limit: Longest episode, in steps, that a resumed run rebuilds.
        use_sde: Explore smoothly, with noise that is a function of the state (gSDE). For Box
            actions.
        sde_sample_freq: Steps after which gSDE draws a new function; -1 for once between two
            updates.
        demos: Demonstrations: a Minari dataset, by folder or id, or a Unity .demo file or folder.
        imitation: How to learn from them: gail, bc for behavioural cloning, or gail+bc.
        env_reward: Weight of the environment's own reward beside imitation; 0 ignores it.
        gail_coef: Weight of GAIL's reward.
        use_actions: Let GAIL's discriminator see actions as well as observations.
        use_vail: Give the discriminator a variational bottleneck.
        gradient_penalty: Weight of the discriminator's squared gradient between expert and policy
            transitions.
        discriminator_arch: Widths of the discriminator's hidden layers.
        discriminator_learning_rate: The discriminator's step size. Takes a schedule.
        discriminator_steps: The discriminator's gradient steps in each iteration.
        bc_steps: Gradient steps of cloning before the first step in the environment.
        bc_learning_rate: The step size of those.
        bc_coef: Weight of the cloning loss beside the algorithm's own. lin_X fades it out.
        buffer_size: Steps that the replay buffer holds. By default a million, or what fits in 2
            GiB.
        buffer_device: Where the replay buffer lives: in host memory, or on the learning device.
        replay_from: Fill the replay buffer with a dataset, named as demos are. It takes the warm-
            up's place.
        learning_starts: Steps before learning begins. By default 5,000 for more than two controls.
        batch_size: Steps in a minibatch. By default it grows with the networks.
        train_freq: Steps of each environment between updates. [N, episode] counts episodes instead.
        train_freq_unit: What train_freq counts: step, or episode for the episodes of all
            environments together.
        gradient_steps: Gradient steps in an update; -1 for one for each step collected.
        n_steps: Rewards summed in a target. auto: 3 if an episode of the warm-up terminates, else
            1.
        burn_in: With memory, steps replayed before a sequence only to refresh its stored state.
        prioritized_replay: Replay steps more often the larger their last error was.
        prioritized_replay_alpha: How strongly errors count; 0 is uniform.
        prioritized_replay_beta: First strength of the correction for that bias. It rises to 1 over
            the run.
        her: Replay steps as if a goal that was reached had been the aim. For goal environments.
        n_sampled_goal: With her, how many steps get such a goal for each that keeps its own.
        goal_selection_strategy: Where in its episode that goal was reached: future, final, or
            episode for anywhere.
        n_critics: How many critics are trained side by side.
        ent_coef: The temperature, beside values that span 10: a number, or auto_X to learn it from
            X.
        target_entropy: What a learned temperature aims at. auto: -0.5 a control.
        use_sde_at_warmup: With gSDE, explore by it before learning_starts too, in place of uniform
            actions.
        log_std_init: With gSDE, the first log deviation of the noise's weights.
        noise_correlation: Of a control's noise with its last, in the warm-up too. By default only
            for up to three.
        n_atoms: Values among which each critic shares out its probability.
        policy_delay: Critics' gradient steps for each of the actor. auto: 3 if the warm-up
            terminates, else 2.
    """

    def __init__(
        self,
        env: Any,
        *,
        config: Any = None,
        steps: int | str | None = None,
        seed: int | str | None = None,
        init_from: Any = None,
        device: Any = "auto",
        actor_device: Any = None,
        fused: bool = True,
        deterministic: bool = True,
        threaded: bool = False,
        workers: int | str = 0,
        worker_timeout: float | str = 120.0,
        runners: int | str = 0,
        cpus_per_runner: float | str = 1.0,
        gpus_per_runner: float | str = 0.0,
        learners: int | str = 1,
        ray_address: str | None = None,
        max_restarts: int | str = 3,
        n_envs: int | str | None = None,
        env_kwargs: Any = {},
        wrappers: Any = [],
        atari: bool = False,
        autoreset: Literal["same_step", "next_step", "disabled"] | None = None,
        capture_env: bool = False,
        curriculum: Any = {},
        lesson: Any = {},
        behaviors: Any = {},
        teams: Any = {},
        critic_only: Any = [],
        frame_stack: int | str = 1,
        stack_padding: Any = "reset",
        max_items: int | str = 32,
        use_masking: bool = True,
        norm_obs: bool = True,
        norm_obs_keys: Any = None,
        clip_obs: float | str | None = 10.0,
        bounded_images: bool = False,
        norm_reward: bool = False,
        net_arch: Any = None,
        activation: Any = "relu",
        layer_norm: bool = True,
        features_dim: int | str = 256,
        grid_channels: int | str | None = None,
        features_extractor: Literal["nature", "flatten"] | None = None,
        encoder: Any = None,
        memory: Literal["lstm", "gru"] | None = None,
        memory_size: int | str = 64,
        sequence_length: int | str = 16,
        gamma: float | str = 0.99,
        learning_rate: float | str | Callable[[float], float] = "lin_2e-3_to_1e-4_by_100k",
        optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] = "adam",
        optimizer_eps: float | str | None = None,
        weight_decay: float | str = 0.0,
        max_grad_norm: float | str | None = None,
        self_play: bool = False,
        self_play_save_steps: int | str | None = None,
        self_play_window: int | str = 10,
        self_play_swap_steps: int | str = 2000,
        self_play_latest_ratio: float | str = 0.5,
        initial_elo: float | str = 1200.0,
        curiosity: Literal["rnd", "icm", "rnd+icm"] | None = None,
        curiosity_coef: float | str | Callable[[float], float] = 0.1,
        curiosity_arch: Any = [64],
        curiosity_learning_rate: float | str | Callable[[float], float] = 0.003,
        out: Any = None,
        progress: bool = True,
        rerun: bool | None = None,
        track: Literal["wandb", "mlflow"] | None = None,
        stop_at_return: float | str | None = None,
        stop_patience: int | str | None = None,
        eval_every: int | str | None = None,
        eval_env: Any = None,
        eval_episodes: int | str = 5,
        checkpoint_every: int | str | None = None,
        keep_checkpoints: int | str = 3,
        env_replay: Literal["rng", "seed", "off"] = "rng",
        env_replay_limit: int | str = 10000,
        use_sde: bool = False,
        sde_sample_freq: int | str = -1,
        demos: Any = None,
        imitation: Literal["gail", "bc", "gail+bc"] | None = None,
        env_reward: float | str = 1.0,
        gail_coef: float | str = 1.0,
        use_actions: bool = True,
        use_vail: bool = False,
        gradient_penalty: float | str = 0.1,
        discriminator_arch: Any = [64, 64],
        discriminator_learning_rate: float | str | Callable[[float], float] = 0.001,
        discriminator_steps: int | str = 16,
        bc_steps: int | str = 1000,
        bc_learning_rate: float | str = 0.003,
        bc_coef: float | str | Callable[[float], float] = "lin_1.0",
        buffer_size: int | str | None = None,
        buffer_device: Literal["host", "device"] = "host",
        replay_from: Any = None,
        learning_starts: int | str = 1000,
        batch_size: int | str = 96,
        train_freq: Any = 1,
        train_freq_unit: Literal["step", "episode"] = "step",
        gradient_steps: int | str = 1,
        n_steps: int | str = "auto",
        burn_in: int | str = 8,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float | str = 0.6,
        prioritized_replay_beta: float | str = 0.4,
        her: bool = False,
        n_sampled_goal: int | str = 4,
        goal_selection_strategy: Literal["future", "final", "episode"] = "future",
        n_critics: int | str = 2,
        ent_coef: float | str = "auto_0.01",
        target_entropy: float | str = "auto",
        use_sde_at_warmup: bool = False,
        log_std_init: float | str = -3.0,
        noise_correlation: float | str = 0.0,
        n_atoms: int | str = 48,
        policy_delay: int | str = "auto",
    ) -> None: ...

class PQN(built_in.PQN):
    """Parallelised Q-networks, for discrete actions: Q(λ) on many environments, without replay.

    Args:
        env: A Gymnasium id, a class, function or instance, or its name as file.py:Name.
        config: A file of options: ours, RL Zoo's or ML-Agents'. Those that are given here win.
        steps: Environment steps in the whole run, over which schedules run their course.
        seed: Seed of every random stream. By default one is drawn, and stored with the run.
        init_from: Start from the weights, and in the shape, of a run, its best folder or a saved
            agent.
        device: Where to learn: auto, cpu, cuda, cuda:N or mps.
        actor_device: Where to choose actions while sampling. By default, on the learning device.
        fused: Capture acting and updates once, and replay them. False runs them in eager PyTorch.
        deterministic: On a GPU, repeat a seed's run bit for bit. False allows TF32 and faster
            kernels.
        threaded: Collect the next rollout in a thread while learning from this one.
        workers: Processes that step the environments; 0 steps them in this one.
        worker_timeout: Seconds without an answer after which a worker counts as hung.
        runners: Ray actors that step the environments and choose the actions; 0 for none.
        cpus_per_runner: CPUs that Ray reserves for a runner. A fraction lets runners share one.
        gpus_per_runner: The share of a GPU on which a runner chooses actions; 0 for the CPU.
        learners: Processes that share each minibatch, this one included. The others are Ray actors.
        ray_address: A Ray cluster to join, as HOST:PORT or auto. By default a local Ray is started.
        max_restarts: How many lost workers, runners or learners are replaced before the run stops.
        n_envs: Sub-environments. By default 8 for PPO and POCA, else 1; at least one a process.
        env_kwargs: Arguments for the environment's constructor.
        wrappers: Wrappers, innermost first: callables, names, or {name: arguments}.
        atari: Preprocess an Atari game in the standard way, and take the published defaults for it.
        autoreset: When a vector environment that does not declare it resets a finished sub-
            environment.
        capture_env: Replay the step of an environment on the GPU as a CUDA graph, together with
            acting.
        curriculum: For each parameter of the environment: a number, a sampler or a list of lessons.
        lesson: The lesson that each parameter is at, from 0. It advances as the run goes on.
        behaviors: Unity behaviours by name, each with options of its own. "*" stands for all
            others.
        teams: The agents of each PettingZoo team. By default, their names tell.
        critic_only: Keys of a Dict observation that the critic sees, and the agent never needs.
        frame_stack: How many of the latest observations the agent sees at once.
        stack_padding: What fills the stack at first: reset (the first observation), zero, or a
            vector's numbers.
        max_items: The most items of a Sequence observation, or words of a mission, during training.
        use_masking: Look for action masks and obey them.
        norm_obs: Standardise observations with running statistics, kept inside the agent.
        norm_obs_keys: Keys of a Dict observation whose numbers are standardised and clipped. By
            default, all.
        clip_obs: The largest size of a standardised observation's entries; none for no limit.
        bounded_images: Take a bounded Box of three axes for an image, also if its bounds are no
            picture's.
        norm_reward: Divide rewards by the running deviation of the discounted return.
        net_arch: Widths of the hidden layers, or {pi: widths, vf: widths}. By default, chosen to
            suit.
        activation: Activation of the hidden layers: tanh, relu, elu, gelu, silu or leakyrelu.
        layer_norm: Normalise each hidden layer, and each image's features, before the activation.
        features_dim: Features that the default encoder draws from each image.
        grid_channels: Encode each image with one convolution of so many channels. By default for
            small grids.
        features_extractor: Stable-Baselines3's in place of the default encoder: nature (its CNN) or
            flatten.
        encoder: Your own encoder: an nn.Module class or factory, or its name as file.py:Name.
        memory: A recurrent layer after the encoder: lstm or gru.
        memory_size: Width of the recurrent layer.
        sequence_length: Most steps that a gradient travels back through memory.
        gamma: Discount factor.
        learning_rate: The step size: a number, lin_X to fall from X to 0, or a function of
            remaining progress.
        optimizer: adam, adamw, rmsprop or sgd, each as in torch.optim.
        optimizer_eps: Added to the optimizer's denominator. By default 1e-5 for PPO and POCA, else
            1e-8.
        weight_decay: With adamw, weights shrink by this times the learning rate. Otherwise an L2
            penalty.
        max_grad_norm: Gradients are scaled down to this norm.
        self_play: Train teams against each other, and against snapshots of their earlier selves.
        self_play_save_steps: Steps between snapshots. By default a fiftieth of the run.
        self_play_window: How many of the latest snapshots are kept as opponents.
        self_play_swap_steps: Moves of the opponents after which another snapshot is drawn.
        self_play_latest_ratio: The share of games against the latest policy, in which every team
            learns.
        initial_elo: The Elo rating of the untrained policy.
        curiosity: Add a reward for surprise: rnd, icm or rnd+icm.
        curiosity_coef: Weight of that reward, which has a deviation of about 1. Takes a schedule.
        curiosity_arch: Widths of the hidden layers of its networks.
        curiosity_learning_rate: Their step size. Takes a schedule.
        out: Folder for checkpoints, logs and the best agent.
        progress: Show progress on standard error.
        rerun: If out holds a run, move that to OUT-old-N and start anew. By default only in a
            notebook.
        track: Also log to Weights & Biases (wandb) or to MLflow (mlflow).
        stop_at_return: Stop once an evaluation, or the mean of the last 100 episodes, reaches this
            return.
        stop_patience: Stop after this many evaluations in a row without a new best.
        eval_every: Steps between evaluations; 0 for none. By default a tenth of a run that has a
            folder.
        eval_env: The environment to evaluate in. By default, a further one made as the training's
            is.
        eval_episodes: Episodes in each evaluation.
        checkpoint_every: Steps between checkpoints. By default, one every two minutes.
        keep_checkpoints: How many of the latest checkpoints are kept.
        env_replay: How a resumed run rebuilds episodes in progress: from np_random, from a seed, or
            not.
        env_replay_limit: Longest episode, in steps, that a resumed run rebuilds.
        n_steps: Steps of each environment in a rollout.
        batch_size: Steps in a minibatch. With many environments, by default at least 1/16 of a
            rollout.
        n_epochs: Passes over each rollout.
        exploration_initial_eps: First share of random actions.
        exploration_final_eps: Last share of random actions.
        exploration_fraction: Part of the run over which that share falls.
        q_lambda: How far a target trusts the rewards that followed (1), and not the next value (0).
    """

    def __init__(
        self,
        env: Any,
        *,
        config: Any = None,
        steps: int | str | None = None,
        seed: int | str | None = None,
        init_from: Any = None,
        device: Any = "auto",
        actor_device: Any = None,
        fused: bool = True,
        deterministic: bool = True,
        threaded: bool = False,
        workers: int | str = 0,
        worker_timeout: float | str = 120.0,
        runners: int | str = 0,
        cpus_per_runner: float | str = 1.0,
        gpus_per_runner: float | str = 0.0,
        learners: int | str = 1,
        ray_address: str | None = None,
        max_restarts: int | str = 3,
        n_envs: int | str | None = None,
        env_kwargs: Any = {},
        wrappers: Any = [],
        atari: bool = False,
        autoreset: Literal["same_step", "next_step", "disabled"] | None = None,
        capture_env: bool = False,
        curriculum: Any = {},
        lesson: Any = {},
        behaviors: Any = {},
        teams: Any = {},
        critic_only: Any = [],
        frame_stack: int | str = 1,
        stack_padding: Any = "reset",
        max_items: int | str = 32,
        use_masking: bool = True,
        norm_obs: bool = True,
        norm_obs_keys: Any = None,
        clip_obs: float | str | None = 10.0,
        bounded_images: bool = False,
        norm_reward: bool = True,
        net_arch: Any = None,
        activation: Any = "relu",
        layer_norm: bool = True,
        features_dim: int | str = 256,
        grid_channels: int | str | None = None,
        features_extractor: Literal["nature", "flatten"] | None = None,
        encoder: Any = None,
        memory: Literal["lstm", "gru"] | None = None,
        memory_size: int | str = 64,
        sequence_length: int | str = 16,
        gamma: float | str = 0.99,
        learning_rate: float | str | Callable[[float], float] = "lin_2e-3",
        optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] = "adam",
        optimizer_eps: float | str | None = None,
        weight_decay: float | str = 0.0,
        max_grad_norm: float | str | None = 10.0,
        self_play: bool = False,
        self_play_save_steps: int | str | None = None,
        self_play_window: int | str = 10,
        self_play_swap_steps: int | str = 2000,
        self_play_latest_ratio: float | str = 0.5,
        initial_elo: float | str = 1200.0,
        curiosity: Literal["rnd", "icm", "rnd+icm"] | None = None,
        curiosity_coef: float | str | Callable[[float], float] = 0.1,
        curiosity_arch: Any = [64],
        curiosity_learning_rate: float | str | Callable[[float], float] = 0.003,
        out: Any = None,
        progress: bool = True,
        rerun: bool | None = None,
        track: Literal["wandb", "mlflow"] | None = None,
        stop_at_return: float | str | None = None,
        stop_patience: int | str | None = None,
        eval_every: int | str | None = None,
        eval_env: Any = None,
        eval_episodes: int | str = 5,
        checkpoint_every: int | str | None = None,
        keep_checkpoints: int | str = 3,
        env_replay: Literal["rng", "seed", "off"] = "rng",
        env_replay_limit: int | str = 10000,
        n_steps: int | str = 32,
        batch_size: int | str = 128,
        n_epochs: int | str = 2,
        exploration_initial_eps: float | str = 1.0,
        exploration_final_eps: float | str = 0.02,
        exploration_fraction: float | str = 0.1,
        q_lambda: float | str = 0.65,
    ) -> None: ...

class POCA(built_in.POCA):
    """MA-POCA, for a cooperative PettingZoo environment whose agents may leave and join.

    Args:
        env: A Gymnasium id, a class, function or instance, or its name as file.py:Name.
        config: A file of options: ours, RL Zoo's or ML-Agents'. Those that are given here win.
        steps: Environment steps in the whole run, over which schedules run their course.
        seed: Seed of every random stream. By default one is drawn, and stored with the run.
        init_from: Start from the weights, and in the shape, of a run, its best folder or a saved
            agent.
        device: Where to learn: auto, cpu, cuda, cuda:N or mps.
        actor_device: Where to choose actions while sampling. By default, on the learning device.
        fused: Capture acting and updates once, and replay them. False runs them in eager PyTorch.
        deterministic: On a GPU, repeat a seed's run bit for bit. False allows TF32 and faster
            kernels.
        threaded: Collect the next rollout in a thread while learning from this one.
        workers: Processes that step the environments; 0 steps them in this one.
        worker_timeout: Seconds without an answer after which a worker counts as hung.
        runners: Ray actors that step the environments and choose the actions; 0 for none.
        cpus_per_runner: CPUs that Ray reserves for a runner. A fraction lets runners share one.
        gpus_per_runner: The share of a GPU on which a runner chooses actions; 0 for the CPU.
        learners: Processes that share each minibatch, this one included. The others are Ray actors.
        ray_address: A Ray cluster to join, as HOST:PORT or auto. By default a local Ray is started.
        max_restarts: How many lost workers, runners or learners are replaced before the run stops.
        n_envs: Sub-environments. By default 8 for PPO and POCA, else 1; at least one a process.
        env_kwargs: Arguments for the environment's constructor.
        wrappers: Wrappers, innermost first: callables, names, or {name: arguments}.
        atari: Preprocess an Atari game in the standard way, and take the published defaults for it.
        autoreset: When a vector environment that does not declare it resets a finished sub-
            environment.
        capture_env: Replay the step of an environment on the GPU as a CUDA graph, together with
            acting.
        curriculum: For each parameter of the environment: a number, a sampler or a list of lessons.
        lesson: The lesson that each parameter is at, from 0. It advances as the run goes on.
        behaviors: Unity behaviours by name, each with options of its own. "*" stands for all
            others.
        teams: The agents of each PettingZoo team. By default, their names tell.
        critic_only: Keys of a Dict observation that the critic sees, and the agent never needs.
        frame_stack: How many of the latest observations the agent sees at once.
        stack_padding: What fills the stack at first: reset (the first observation), zero, or a
            vector's numbers.
        max_items: The most items of a Sequence observation, or words of a mission, during training.
        use_masking: Look for action masks and obey them.
        norm_obs: Standardise observations with running statistics, kept inside the agent.
        norm_obs_keys: Keys of a Dict observation whose numbers are standardised and clipped. By
            default, all.
        clip_obs: The largest size of a standardised observation's entries; none for no limit.
        bounded_images: Take a bounded Box of three axes for an image, also if its bounds are no
            picture's.
        norm_reward: Divide rewards by the running deviation of the discounted return.
        net_arch: Widths of the hidden layers, or {pi: widths, vf: widths}. By default, chosen to
            suit.
        activation: Activation of the actors' hidden layers: tanh, relu, elu, gelu, silu or
            leakyrelu.
        layer_norm: Normalise each hidden layer, and each image's features, before the activation.
        features_dim: Features that the default encoder draws from each image.
        grid_channels: Encode each image with one convolution of so many channels. By default for
            small grids.
        features_extractor: Stable-Baselines3's in place of the default encoder: nature (its CNN) or
            flatten.
        encoder: Your own encoder: an nn.Module class or factory, or its name as file.py:Name.
        memory: A recurrent layer after the encoder: lstm or gru.
        memory_size: Width of the recurrent layer.
        sequence_length: Most steps that a gradient travels back through memory.
        gamma: Discount factor.
        learning_rate: The step size. Takes a schedule. By default lower for Box actions, images or
            memory.
        optimizer: adam, adamw, rmsprop or sgd, each as in torch.optim.
        optimizer_eps: Added to the optimizer's denominator. By default 1e-5 for PPO and POCA, else
            1e-8.
        weight_decay: With adamw, weights shrink by this times the learning rate. Otherwise an L2
            penalty.
        max_grad_norm: Gradients are scaled down to this norm.
        self_play: Train teams against each other, and against snapshots of their earlier selves.
        self_play_save_steps: Steps between snapshots. By default a fiftieth of the run.
        self_play_window: How many of the latest snapshots are kept as opponents.
        self_play_swap_steps: Moves of the opponents after which another snapshot is drawn.
        self_play_latest_ratio: The share of games against the latest policy, in which every team
            learns.
        initial_elo: The Elo rating of the untrained policy.
        curiosity: Add a reward for surprise: rnd, icm or rnd+icm.
        curiosity_coef: Weight of that reward, which has a deviation of about 1. Takes a schedule.
        curiosity_arch: Widths of the hidden layers of its networks.
        curiosity_learning_rate: Their step size. Takes a schedule.
        out: Folder for checkpoints, logs and the best agent.
        progress: Show progress on standard error.
        rerun: If out holds a run, move that to OUT-old-N and start anew. By default only in a
            notebook.
        track: Also log to Weights & Biases (wandb) or to MLflow (mlflow).
        stop_at_return: Stop once an evaluation, or the mean of the last 100 episodes, reaches this
            return.
        stop_patience: Stop after this many evaluations in a row without a new best.
        eval_every: Steps between evaluations; 0 for none. By default a tenth of a run that has a
            folder.
        eval_env: The environment to evaluate in. By default, a further one made as the training's
            is.
        eval_episodes: Episodes in each evaluation.
        checkpoint_every: Steps between checkpoints. By default, one every two minutes.
        keep_checkpoints: How many of the latest checkpoints are kept.
        env_replay: How a resumed run rebuilds episodes in progress: from np_random, from a seed, or
            not.
        env_replay_limit: Longest episode, in steps, that a resumed run rebuilds.
        demos: Demonstrations: a Minari dataset, by folder or id, or a Unity .demo file or folder.
        imitation: How to learn from them: gail, bc for behavioural cloning, or gail+bc.
        env_reward: Weight of the environment's own reward beside imitation; 0 ignores it.
        gail_coef: Weight of GAIL's reward.
        use_actions: Let GAIL's discriminator see actions as well as observations.
        use_vail: Give the discriminator a variational bottleneck.
        gradient_penalty: Weight of the discriminator's squared gradient between expert and policy
            transitions.
        discriminator_arch: Widths of the discriminator's hidden layers.
        discriminator_learning_rate: The discriminator's step size. Takes a schedule.
        discriminator_steps: The discriminator's gradient steps in each iteration.
        bc_steps: Gradient steps of cloning before the first step in the environment.
        bc_learning_rate: The step size of those.
        bc_coef: Weight of the cloning loss beside the algorithm's own. lin_X fades it out.
        n_steps: Steps of each environment in a rollout. By default 256 for Box actions, fewer if
            many.
        batch_size: Steps in a minibatch: of one agent for an actor, and of a whole team for the
            critic.
        n_epochs: Passes over each rollout.
        use_sde: Explore smoothly, with noise that is a function of the state (gSDE). For Box
            actions.
        sde_sample_freq: Steps after which gSDE draws a new function; -1 for once between two
            updates.
        gae_lambda: Trades bias (0) for variance (1). With memory or several branches, 0.8 by
            default.
        clip_range: How far from 1 the probability ratio can still earn a gain. Takes a schedule.
        clip_range_vf: How far a value or baseline can move from its rollout's estimate. Takes a
            schedule.
        clip_reward: The largest size of a normalised reward. Rare large ones then count for too
            little.
        normalize_advantage: Standardise the advantages.
        advantage_scope: Over what. By minibatch, as in Stable-Baselines3, rare large losses count
            for too little.
        ent_coef: Weight of the entropy bonus. Takes a schedule. With continuous actions, 0 by
            default.
        average_entropy: Divide ent_coef among the controls of a Box action, as ML-Agents does.
        vf_coef: Weight of the value loss.
        target_kl: An update stops after an epoch whose KL divergence exceeds 1.5 times this.
        kl_coef: First weight of the adaptive KL penalty; 0 for no penalty.
        kl_target: The KL divergence that the penalty's weight adapts towards.
        ortho_init: Start from orthogonal weights and a nearly uniform policy, and not as PyTorch
            does.
        log_std_init: First log deviation of Box actions. With gSDE, -2 by default.
        log_std_units: Of log_std_init: scaled, with the bounds mapped to ±1, or env, as in Stable-
            Baselines3.
        attention_size: Width of an agent's embedding in the critic, which four heads share.
    """

    def __init__(
        self,
        env: Any,
        *,
        config: Any = None,
        steps: int | str | None = None,
        seed: int | str | None = None,
        init_from: Any = None,
        device: Any = "auto",
        actor_device: Any = None,
        fused: bool = True,
        deterministic: bool = True,
        threaded: bool = False,
        workers: int | str = 0,
        worker_timeout: float | str = 120.0,
        runners: int | str = 0,
        cpus_per_runner: float | str = 1.0,
        gpus_per_runner: float | str = 0.0,
        learners: int | str = 1,
        ray_address: str | None = None,
        max_restarts: int | str = 3,
        n_envs: int | str | None = None,
        env_kwargs: Any = {},
        wrappers: Any = [],
        atari: bool = False,
        autoreset: Literal["same_step", "next_step", "disabled"] | None = None,
        capture_env: bool = False,
        curriculum: Any = {},
        lesson: Any = {},
        behaviors: Any = {},
        teams: Any = {},
        critic_only: Any = [],
        frame_stack: int | str = 1,
        stack_padding: Any = "reset",
        max_items: int | str = 32,
        use_masking: bool = True,
        norm_obs: bool = True,
        norm_obs_keys: Any = None,
        clip_obs: float | str | None = 10.0,
        bounded_images: bool = False,
        norm_reward: bool = True,
        net_arch: Any = None,
        activation: Any = "relu",
        layer_norm: bool = False,
        features_dim: int | str = 256,
        grid_channels: int | str | None = None,
        features_extractor: Literal["nature", "flatten"] | None = None,
        encoder: Any = None,
        memory: Literal["lstm", "gru"] | None = None,
        memory_size: int | str = 64,
        sequence_length: int | str = 16,
        gamma: float | str = 0.98,
        learning_rate: float | str | Callable[[float], float] = 0.002,
        optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] = "adam",
        optimizer_eps: float | str | None = None,
        weight_decay: float | str = 0.0,
        max_grad_norm: float | str | None = 0.5,
        self_play: bool = False,
        self_play_save_steps: int | str | None = None,
        self_play_window: int | str = 10,
        self_play_swap_steps: int | str = 2000,
        self_play_latest_ratio: float | str = 0.5,
        initial_elo: float | str = 1200.0,
        curiosity: Literal["rnd", "icm", "rnd+icm"] | None = None,
        curiosity_coef: float | str | Callable[[float], float] = 0.1,
        curiosity_arch: Any = [64],
        curiosity_learning_rate: float | str | Callable[[float], float] = 0.003,
        out: Any = None,
        progress: bool = True,
        rerun: bool | None = None,
        track: Literal["wandb", "mlflow"] | None = None,
        stop_at_return: float | str | None = None,
        stop_patience: int | str | None = None,
        eval_every: int | str | None = None,
        eval_env: Any = None,
        eval_episodes: int | str = 5,
        checkpoint_every: int | str | None = None,
        keep_checkpoints: int | str = 3,
        env_replay: Literal["rng", "seed", "off"] = "rng",
        env_replay_limit: int | str = 10000,
        demos: Any = None,
        imitation: Literal["gail", "bc", "gail+bc"] | None = None,
        env_reward: float | str = 1.0,
        gail_coef: float | str = 1.0,
        use_actions: bool = True,
        use_vail: bool = False,
        gradient_penalty: float | str = 0.1,
        discriminator_arch: Any = [64, 64],
        discriminator_learning_rate: float | str | Callable[[float], float] = 0.001,
        discriminator_steps: int | str = 16,
        bc_steps: int | str = 1000,
        bc_learning_rate: float | str = 0.003,
        bc_coef: float | str | Callable[[float], float] = "lin_1.0",
        n_steps: int | str = 128,
        batch_size: int | str = 256,
        n_epochs: int | str = 4,
        use_sde: bool = False,
        sde_sample_freq: int | str = -1,
        gae_lambda: float | str = 0.95,
        clip_range: float | str | Callable[[float], float] = 0.2,
        clip_range_vf: float | str | Callable[[float], float] | None = 0.2,
        clip_reward: float | str | None = None,
        normalize_advantage: bool = True,
        advantage_scope: Literal["rollout", "minibatch"] = "rollout",
        ent_coef: float | str | Callable[[float], float] = 0.01,
        average_entropy: bool = False,
        vf_coef: float | str = 0.5,
        target_kl: float | str | None = None,
        kl_coef: float | str = 0.0,
        kl_target: float | str = 0.01,
        ortho_init: bool = True,
        log_std_init: float | str = 0.0,
        log_std_units: Literal["scaled", "env"] = "scaled",
        attention_size: int | str = 32,
    ) -> None: ...

class IQL(built_in.IQL):
    """Implicit Q-learning, from a dataset that takes the environment's place.

    `sd.IQL("demos/hopper").learn(50_000)`, in which a step is a gradient step.

    Args:
        env: In an environment's place, a Minari dataset's folder or id.
        config: A file of options: ours, RL Zoo's or ML-Agents'. Those that are given here win.
        steps: Gradient steps in the whole run, over which schedules run their course.
        seed: Seed of every random stream. By default one is drawn, and stored with the run.
        init_from: Start from the weights, and in the shape, of a run, its best folder or a saved
            agent.
        device: Where to learn: auto, cpu, cuda, cuda:N or mps.
        fused: Capture acting and updates once, and replay them. False runs them in eager PyTorch.
        deterministic: On a GPU, repeat a seed's run bit for bit. False allows TF32 and faster
            kernels.
        env_kwargs: Arguments for the environment's constructor.
        wrappers: Wrappers, innermost first: callables, names, or {name: arguments}.
        autoreset: When a vector environment that does not declare it resets a finished sub-
            environment.
        critic_only: Keys of a Dict observation that the critic sees, and the agent never needs.
        frame_stack: How many of the latest observations the agent sees at once.
        stack_padding: What fills the stack at first: reset (the first observation), zero, or a
            vector's numbers.
        max_items: The most items of a Sequence observation, or words of a mission, during training.
        use_masking: Look for action masks and obey them.
        norm_obs: Standardise observations with running statistics, kept inside the agent.
        norm_obs_keys: Keys of a Dict observation whose numbers are standardised and clipped. By
            default, all.
        clip_obs: The largest size of a standardised observation's entries; none for no limit.
        bounded_images: Take a bounded Box of three axes for an image, also if its bounds are no
            picture's.
        norm_reward: Divide rewards by the running mean size of those that are not 0.
        net_arch: Widths of the hidden layers, or {pi: widths, vf: widths}. By default, chosen to
            suit.
        activation: Activation of the hidden layers: tanh, relu, elu, gelu, silu or leakyrelu.
        layer_norm: Normalise each hidden layer, and each image's features, before the activation.
        features_dim: Features that the default encoder draws from each image.
        grid_channels: Encode each image with one convolution of so many channels. By default for
            small grids.
        features_extractor: Stable-Baselines3's in place of the default encoder: nature (its CNN) or
            flatten.
        encoder: Your own encoder: an nn.Module class or factory, or its name as file.py:Name.
        memory: A recurrent layer after the encoder: lstm or gru.
        memory_size: Width of the recurrent layer.
        sequence_length: Most steps that a gradient travels back through memory.
        gamma: Discount factor.
        learning_rate: The step size: a number, lin_X to fall from X to 0, or a function of
            remaining progress.
        optimizer: adam, adamw, rmsprop or sgd, each as in torch.optim.
        optimizer_eps: Added to the optimizer's denominator. By default 1e-5 for PPO and POCA, else
            1e-8.
        weight_decay: With adamw, weights shrink by this times the learning rate. Otherwise an L2
            penalty.
        max_grad_norm: Gradients are scaled down to this norm.
        out: Folder for checkpoints, logs and the best agent.
        progress: Show progress on standard error.
        rerun: If out holds a run, move that to OUT-old-N and start anew. By default only in a
            notebook.
        track: Also log to Weights & Biases (wandb) or to MLflow (mlflow).
        stop_at_return: Stop once an evaluation, or the mean of the last 100 episodes, reaches this
            return.
        stop_patience: Stop after this many evaluations in a row without a new best.
        eval_every: Steps between evaluations; 0 for none. By default a tenth of a run that has a
            folder.
        eval_env: The environment to evaluate in. By default, a further one made as the training's
            is.
        eval_episodes: Episodes in each evaluation.
        checkpoint_every: Steps between checkpoints. By default, one every two minutes.
        keep_checkpoints: How many of the latest checkpoints are kept.
        buffer_size: Steps that the replay buffer holds. By default a million, or what fits in 2
            GiB.
        buffer_device: Where the replay buffer lives: in host memory, or on the learning device.
        batch_size: Steps in a minibatch.
        n_steps: Rewards summed before the target's estimate takes over.
        burn_in: With memory, steps replayed before a sequence only to refresh its stored state.
        prioritized_replay: Replay steps more often the larger their last error was.
        prioritized_replay_alpha: How strongly errors count; 0 is uniform.
        prioritized_replay_beta: First strength of the correction for that bias. It rises to 1 over
            the run.
        n_critics: How many critics are trained side by side.
        tau: Share of the way that the target networks move when they are updated.
        expectile: A state's value is this expectile of its actions'. 0.5 is their mean, and 1 the
            best.
        beta: How much more a better action is imitated, for each unit of advantage. 0 is cloning.
    """

    def __init__(
        self,
        env: Any,
        *,
        config: Any = None,
        steps: int | str | None = None,
        seed: int | str | None = None,
        init_from: Any = None,
        device: Any = "auto",
        fused: bool = True,
        deterministic: bool = True,
        env_kwargs: Any = {},
        wrappers: Any = [],
        autoreset: Literal["same_step", "next_step", "disabled"] | None = None,
        critic_only: Any = [],
        frame_stack: int | str = 1,
        stack_padding: Any = "reset",
        max_items: int | str = 32,
        use_masking: bool = True,
        norm_obs: bool = True,
        norm_obs_keys: Any = None,
        clip_obs: float | str | None = 10.0,
        bounded_images: bool = False,
        norm_reward: bool = True,
        net_arch: Any = None,
        activation: Any = "relu",
        layer_norm: bool = False,
        features_dim: int | str = 256,
        grid_channels: int | str | None = None,
        features_extractor: Literal["nature", "flatten"] | None = None,
        encoder: Any = None,
        memory: Literal["lstm", "gru"] | None = None,
        memory_size: int | str = 64,
        sequence_length: int | str = 16,
        gamma: float | str = 0.99,
        learning_rate: float | str | Callable[[float], float] = "lin_1e-3",
        optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] = "adam",
        optimizer_eps: float | str | None = None,
        weight_decay: float | str = 0.0,
        max_grad_norm: float | str | None = None,
        out: Any = None,
        progress: bool = True,
        rerun: bool | None = None,
        track: Literal["wandb", "mlflow"] | None = None,
        stop_at_return: float | str | None = None,
        stop_patience: int | str | None = None,
        eval_every: int | str | None = None,
        eval_env: Any = None,
        eval_episodes: int | str = 5,
        checkpoint_every: int | str | None = None,
        keep_checkpoints: int | str = 3,
        buffer_size: int | str | None = None,
        buffer_device: Literal["host", "device"] = "host",
        batch_size: int | str = 256,
        n_steps: int | str = 1,
        burn_in: int | str = 8,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float | str = 0.6,
        prioritized_replay_beta: float | str = 0.4,
        n_critics: int | str = 2,
        tau: float | str = 0.005,
        expectile: float | str = 0.7,
        beta: float | str = 3.0,
    ) -> None: ...

class BC(built_in.BC):
    """Behavioural cloning, from a dataset that takes the environment's place.

    Args:
        env: In an environment's place, a Minari dataset's folder or id.
        config: A file of options: ours, RL Zoo's or ML-Agents'. Those that are given here win.
        steps: Gradient steps in the whole run, over which schedules run their course.
        seed: Seed of every random stream. By default one is drawn, and stored with the run.
        init_from: Start from the weights, and in the shape, of a run, its best folder or a saved
            agent.
        device: Where to learn: auto, cpu, cuda, cuda:N or mps.
        fused: Capture acting and updates once, and replay them. False runs them in eager PyTorch.
        deterministic: On a GPU, repeat a seed's run bit for bit. False allows TF32 and faster
            kernels.
        env_kwargs: Arguments for the environment's constructor.
        wrappers: Wrappers, innermost first: callables, names, or {name: arguments}.
        autoreset: When a vector environment that does not declare it resets a finished sub-
            environment.
        frame_stack: How many of the latest observations the agent sees at once.
        stack_padding: What fills the stack at first: reset (the first observation), zero, or a
            vector's numbers.
        max_items: The most items of a Sequence observation, or words of a mission, during training.
        use_masking: Look for action masks and obey them.
        norm_obs: Standardise observations with running statistics, kept inside the agent.
        norm_obs_keys: Keys of a Dict observation whose numbers are standardised and clipped. By
            default, all.
        clip_obs: The largest size of a standardised observation's entries; none for no limit.
        bounded_images: Take a bounded Box of three axes for an image, also if its bounds are no
            picture's.
        net_arch: Widths of the hidden layers, or {pi: widths, vf: widths}. By default, chosen to
            suit.
        activation: Activation of the hidden layers: tanh, relu, elu, gelu, silu or leakyrelu.
        layer_norm: Normalise each hidden layer, and each image's features, before the activation.
        features_dim: Features that the default encoder draws from each image.
        grid_channels: Encode each image with one convolution of so many channels. By default for
            small grids.
        features_extractor: Stable-Baselines3's in place of the default encoder: nature (its CNN) or
            flatten.
        encoder: Your own encoder: an nn.Module class or factory, or its name as file.py:Name.
        memory: A recurrent layer after the encoder: lstm or gru.
        memory_size: Width of the recurrent layer.
        sequence_length: Most steps that a gradient travels back through memory.
        learning_rate: The step size: a number, lin_X to fall from X to 0, or a function of
            remaining progress.
        optimizer: adam, adamw, rmsprop or sgd, each as in torch.optim.
        optimizer_eps: Added to the optimizer's denominator. By default 1e-5 for PPO and POCA, else
            1e-8.
        weight_decay: With adamw, weights shrink by this times the learning rate. Otherwise an L2
            penalty.
        max_grad_norm: Gradients are scaled down to this norm.
        out: Folder for checkpoints, logs and the best agent.
        progress: Show progress on standard error.
        rerun: If out holds a run, move that to OUT-old-N and start anew. By default only in a
            notebook.
        track: Also log to Weights & Biases (wandb) or to MLflow (mlflow).
        stop_at_return: Stop once an evaluation, or the mean of the last 100 episodes, reaches this
            return.
        stop_patience: Stop after this many evaluations in a row without a new best.
        eval_every: Steps between evaluations; 0 for none. By default a tenth of a run that has a
            folder.
        eval_env: The environment to evaluate in. By default, a further one made as the training's
            is.
        eval_episodes: Episodes in each evaluation.
        checkpoint_every: Steps between checkpoints. By default, one every two minutes.
        keep_checkpoints: How many of the latest checkpoints are kept.
        buffer_size: Steps that the replay buffer holds. By default a million, or what fits in 2
            GiB.
        buffer_device: Where the replay buffer lives: in host memory, or on the learning device.
        batch_size: Steps in a minibatch.
        burn_in: With memory, steps replayed before a sequence only to refresh its stored state.
        prioritized_replay: Replay steps more often the larger their last error was.
        prioritized_replay_alpha: How strongly errors count; 0 is uniform.
        prioritized_replay_beta: First strength of the correction for that bias. It rises to 1 over
            the run.
    """

    def __init__(
        self,
        env: Any,
        *,
        config: Any = None,
        steps: int | str | None = None,
        seed: int | str | None = None,
        init_from: Any = None,
        device: Any = "auto",
        fused: bool = True,
        deterministic: bool = True,
        env_kwargs: Any = {},
        wrappers: Any = [],
        autoreset: Literal["same_step", "next_step", "disabled"] | None = None,
        frame_stack: int | str = 1,
        stack_padding: Any = "reset",
        max_items: int | str = 32,
        use_masking: bool = True,
        norm_obs: bool = True,
        norm_obs_keys: Any = None,
        clip_obs: float | str | None = 10.0,
        bounded_images: bool = False,
        net_arch: Any = None,
        activation: Any = "relu",
        layer_norm: bool = False,
        features_dim: int | str = 256,
        grid_channels: int | str | None = None,
        features_extractor: Literal["nature", "flatten"] | None = None,
        encoder: Any = None,
        memory: Literal["lstm", "gru"] | None = None,
        memory_size: int | str = 64,
        sequence_length: int | str = 16,
        learning_rate: float | str | Callable[[float], float] = "lin_1e-3",
        optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] = "adam",
        optimizer_eps: float | str | None = None,
        weight_decay: float | str = 0.0,
        max_grad_norm: float | str | None = None,
        out: Any = None,
        progress: bool = True,
        rerun: bool | None = None,
        track: Literal["wandb", "mlflow"] | None = None,
        stop_at_return: float | str | None = None,
        stop_patience: int | str | None = None,
        eval_every: int | str | None = None,
        eval_env: Any = None,
        eval_episodes: int | str = 5,
        checkpoint_every: int | str | None = None,
        keep_checkpoints: int | str = 3,
        buffer_size: int | str | None = None,
        buffer_device: Literal["host", "device"] = "host",
        batch_size: int | str = 256,
        burn_in: int | str = 8,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float | str = 0.6,
        prioritized_replay_beta: float | str = 0.4,
    ) -> None: ...
