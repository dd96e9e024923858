"""Starts a model's engines and its judge, with no trainer."""

from nemo_rl.concurrency import in_thread
from nemo_rl.config.schema import Config, MegatronConfig
from nemo_rl.judge.model import load_judge_info
from nemo_rl.placement.plan import make_plan
from nemo_rl.startup import DriverModel, StartedModel
from nemo_rl.workers.cluster import Cluster
from nemo_rl.workers.group import start_engines
from nemo_rl.workers.judges import start_with_judge
from nemo_rl.workers.replicas import Replicas

# Changes to a config, after which the engines have every GPU to themselves.
WITHOUT_TRAINER = {
    "policy.backend": "torch",
    "policy.num_workers": None,
    "policy.megatron_cfg": MegatronConfig(),
    "policy.router_replay.enabled": False,
    "policy.generation.colocated.enabled": True,
    "policy.generation.colocated.offload": True,
    "grpo.async_grpo.enabled": False,
}


async def start_engines_alone(config: Config, model: DriverModel, cluster: Cluster) -> StartedModel[Replicas]:
    judge = await in_thread(load_judge_info, config)
    plan = make_plan(config, model.files.info, cluster.nodes, judge.files.info if judge else None, trains=False)
    replicas, judge_engines = await start_with_judge(start_engines(cluster, plan), cluster, plan)
    return StartedModel(model, replicas, replicas, judge.served_by(judge_engines, config) if judge else None)
