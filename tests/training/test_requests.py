"""An option that is asked for, and can have no effect in the run, is refused."""

import pytest

import samedevice as sd
from samedevice.config import BY_ALGORITHM, PPOOptions
from samedevice.config.files import Config
from samedevice.config.markers import EnvTraits, Needs
from samedevice.errors import OptionError
from samedevice.integrations.formats import configured
from tests.support.training import ROOT

PLAIN = EnvTraits(*[False] * len(EnvTraits._fields))
BOX = PLAIN._replace(has_box_actions=True, has_only_box_actions=True)
GAIL, CLONING = ({"demos": "demos", "imitation": each} for each in ("gail", "bc"))
QUIET = {"seed": 0, "progress": False, "device": "cpu", "n_envs": 1}
# An algorithm, options with no effect, and the options or the environment that give them one.
CASES = [
    ("ppo", {"memory_size": 3, "sequence_length": 3, "critic_memory": True}, {"memory": "gru"}),
    ("ppo", {"self_play_window": 3, "self_play_save_steps": 3}, {"self_play": True}),
    ("ppo", {"self_play_swap_steps": 3, "self_play_latest_ratio": 1}, {"self_play": True}),
    ("ppo", {"initial_elo": 0}, {"self_play": True}),
    ("ppo", {"curiosity_coef": 1, "curiosity_arch": [3]}, {"curiosity": "rnd"}),
    ("ppo", {"curiosity_learning_rate": 1}, {"curiosity": "icm"}),
    ("ppo", {"cpus_per_runner": 2, "gpus_per_runner": 1}, {"runners": 1}),
    ("ppo", {"ray_address": "auto"}, {"learners": 2}),
    ("ppo", {"worker_timeout": 3, "max_restarts": 0}, {"workers": 1}),
    ("ppo", {"worker_timeout": 3, "max_restarts": 0}, PLAIN._replace(has_behaviors=True)),
    ("ppo", {"checkpoint_every": 3}, {"out": "run"}),
    ("ppo", {"env_replay": "off", "env_replay_limit": 3}, {"env_replay": "seed"}),
    ("ppo", {"teams": {"us": ["a"]}}, PLAIN._replace(is_pettingzoo=True)),
    ("ppo", {"features_dim": 3, "features_extractor": "nature"}, PLAIN._replace(has_images=True)),
    ("ppo", {"grid_channels": 3}, PLAIN._replace(has_images=True)),
    ("ppo", {"max_items": 3}, PLAIN._replace(has_sets=True)),
    ("sac", {"noise_correlation": 0.5}, BOX),
    ("ppo", {"log_std_init": -1, "average_entropy": True}, BOX),
    ("ppo", {"net_arch": [], "layer_norm": True}, {"net_arch": [3]}),
    ("ppo", {"log_std_units": "env"}, BOX),
    ("ppo", {"stack_padding": "zero"}, {"frame_stack": 2}),
    ("ppo", {"norm_obs": False, "clip_obs": 3, "norm_obs_keys": ["a"]}, {"norm_obs": True}),
    ("ppo", {"norm_reward": False, "clip_reward": 3}, {"norm_reward": True}),
    ("ppo", {"optimizer": "sgd", "optimizer_eps": 1}, {"optimizer": "adam"}),
    (
        "ppo",
        {"normalize_advantage": False, "advantage_scope": "minibatch"},
        {"normalize_advantage": True},
    ),
    ("ppo", {"kl_target": 1}, {"kl_coef": 1}),
    ("ppo", {"sde_sample_freq": 4}, {"use_sde": True}),
    ("ppo", {"env_reward": 0, "gail_coef": 2, "use_actions": False, "use_vail": True}, GAIL),
    ("ppo", CLONING | {"gradient_penalty": 0, "discriminator_arch": [3]}, GAIL),
    ("ppo", CLONING | {"discriminator_steps": 3, "discriminator_learning_rate": 1}, GAIL),
    ("ppo", GAIL | {"bc_steps": 3, "bc_coef": 1, "bc_learning_rate": 1}, CLONING),
    ("ppo", CLONING | {"bc_steps": 0, "bc_learning_rate": 1}, {"bc_steps": 1}),
    ("dqn", {"burn_in": 0}, {"memory": "lstm"}),
    ("dqn", {"prioritized_replay_alpha": 1}, {"prioritized_replay": True}),
    ("dqn", {"prioritized_replay_beta": 1}, {"prioritized_replay": True}),
    ("sac", {"n_sampled_goal": 1, "goal_selection_strategy": "final"}, {"her": True}),
    ("sac", {"use_sde_at_warmup": True, "log_std_init": -1}, {"use_sde": True}),
    ("sac", {"ent_coef": 0.1, "target_entropy": -1}, {"ent_coef": "auto"}),
    ("td3", {"noise_std": 0, "noise_type": "ornstein-uhlenbeck"}, {"noise_std": "lin_1"}),
    ("td3", {"target_policy_noise": 0, "target_noise_clip": 1}, {"target_policy_noise": 1}),
]


@pytest.mark.parametrize(("algorithm", "options", "remedy"), CASES)
def test_an_option_is_refused_until_its_need_is_met(algorithm, options, remedy):
    kind = BY_ALGORITHM[algorithm]
    more, env = (remedy, PLAIN) if isinstance(remedy, dict) else ({}, remedy)
    for name in options.keys() - {*more, "demos", "imitation"}:
        with pytest.raises(OptionError, match=f"{name} has no effect in this run: it needs"):
            kind.parse(options).require_effect([name], PLAIN)
    kind.parse(options | more).require_effect(options, env)


@pytest.mark.parametrize("kind", BY_ALGORITHM.values())
def test_every_need_has_a_case_and_a_default_is_no_request(kind):
    fields = kind.model_fields
    needy = {k for k in fields if any(isinstance(part, Needs) for part in fields[k].metadata)}
    assert needy <= {name for _, options, _ in CASES for name in options}
    kind.parse({name: field.default for name, field in fields.items()}).require_effect(needy, PLAIN)


def test_features_dim_needs_a_network_with_the_default_encoder():
    options, env = {"encoder": "a:B", "features_dim": 3}, PLAIN._replace(has_images=True)
    with pytest.raises(OptionError, match="features_dim has no effect"):
        PPOOptions.parse(options).require_effect(options, env)
    for name, more in ("ppo", GAIL), ("dqn", {"curiosity": "rnd"}), ("poca", {}):
        BY_ALGORITHM[name].parse(options | more).require_effect(options, env)


def test_it_is_enough_that_one_behaviour_has_use_for_it():
    behaviors = {"A": {"memory": "gru"}, "B": {}}
    options = {"memory_size": 3, "behaviors": behaviors}
    PPOOptions.parse(options).require_effect(options)
    behaviors["B"]["sequence_length"] = 3
    with pytest.raises(OptionError, match="sequence_length has no effect"):
        PPOOptions.parse(options).require_effect(options)


def test_what_a_run_has_stored_is_no_request(tmp_path):
    unused = {"memory_size": 3, "curiosity_coef": 1, "features_dim": 3}
    sd.PPO("CartPole-v1", config=Config(unused, {}), **QUIET).save(tmp_path)
    sd.resume(tmp_path, curiosity_coef=1).close()
    sd.resume(tmp_path, config=tmp_path / "options.yaml").close()
    assert sd.PPO("CartPole-v1", config=tmp_path / "options.yaml").options.memory_size == 3
    assert sd.PPO("CartPole-v1", init_from=tmp_path, **QUIET).options.memory_size == 3
    with pytest.raises(OptionError, match="curiosity_coef has no effect"):
        sd.resume(tmp_path, curiosity_coef=2)


def test_every_releases_options_file_is_known_for_one():
    files = [*ROOT.glob("tests/runs/stored/v*/*/options.yaml")]
    assert files and not any(configured({"config": each}, None, None).requested for each in files)


def test_a_search_needs_one_trial_in_which_it_has_an_effect(tmp_path, monkeypatch):
    options = {"out": tmp_path, "steps": 100, "scheduler": "asha"}
    with pytest.raises(OptionError, match="memory_size has no effect"):
        sd.tune("ppo", "CartPole-v1", {"memory_size": "64,128"}, **options)
    with pytest.raises(OptionError, match="kl_target has no effect"):
        sd.tune("ppo", "CartPole-v1", {"gamma": "0.9:1"}, kl_target=1, **options)
    monkeypatch.setattr("samedevice.tuning._run", lambda *_: "searched")
    space = {"memory": "none,gru", "memory_size": "8:16", "kl_coef": "0:1"}
    assert sd.tune("ppo", "CartPole-v1", space, kl_target=1, **options) == "searched"


def test_a_trainer_refuses_it_with_the_files_line(tmp_path):
    (tmp_path / "a.yaml").write_text("gamma: 0.9\nfeatures_dim: 3")
    with pytest.raises(OptionError, match=r"line 2: features_dim has no effect .* needs images"):
        sd.PPO("CartPole-v1", config=tmp_path / "a.yaml", out=tmp_path / "run", **QUIET)
    assert not (tmp_path / "run").exists()
    trainer = sd.PPO("CartPole-v1", **QUIET)
    with pytest.raises(OptionError, match="kl_target has no effect"):
        trainer.set(kl_target=1)
    trainer.set(kl_target=1, kl_coef=1)
    trainer.set(kl_coef=0)  # which leaves kl_target, and does not ask for it
    assert (trainer.options.kl_coef, trainer.options.kl_target) == (0, 1)
