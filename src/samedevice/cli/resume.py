"""`samedevice resume DIR`."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import samedevice
from samedevice.cli.flags import Parser
from samedevice.cli.running import MAX_SIMULATED_GPUS, run
from samedevice.cli.tune import tune_to_the_end
from samedevice.config import BY_ALGORITHM
from samedevice.config.search import SearchOptions
from samedevice.errors import warnings_filter
from samedevice.integrations.formats import configured, naming_lines

DESCRIPTION = """\
Continue a run from its last checkpoint, up to its own --steps unless a new total is given.
Options that are given hold from the first gradient step; the others stay as they were.
The folder of --seeds continues each of its runs.
A tuning run goes on from its last round. --simulate leaves a real run as it is."""

EXAMPLES = """\
  samedevice resume runs/pole
  samedevice resume runs/pole --steps 200k --learning-rate 1e-4 --device cuda"""


def main(argv: list[str]) -> int:
    parser = Parser("resume", DESCRIPTION, EXAMPLES, "DIR [options]")
    parser.add_run()
    parser.add_argument("--env", help="The environment, if it has moved or is not to be trusted.")
    parser.add_config()
    parser.add_simulate()
    parser.add_jobs()
    # The run says which algorithm it is, and refuses the options of the others.
    fields = {k: v for kind in BY_ALGORITHM.values() for k, v in kind.model_fields.items()}
    fields |= {k: v for k, v in SearchOptions.model_fields.items() if k.endswith("_per_trial")}
    parser.add_options(fields, show_defaults=False)
    flags = parser.read(argv)
    folder, env = flags.pop("run"), flags.pop("env", None)
    simulate, trust_code = flags.pop("simulate", False), flags.pop("trust_code", False)
    jobs = flags.pop("jobs", None)
    config = configured(flags, None, None)
    options = config.options

    def job() -> None:
        from samedevice.runs.folder import RunFolder

        stored, out = RunFolder(folder), RunFolder(options.get("out") or folder)
        is_simulated = all(RunFolder(each).is_simulated for each in stored.seeds() or [folder])
        if not simulate or is_simulated or out.path.resolve() != stored.path.resolve():
            go_on(folder, options)
            return
        with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            go_on(folder, options | {"out": str(Path(scratch, "run")), "track": None})
        print(f"That was a temporary copy, and {folder} is unchanged. A new --out keeps the copy.")

    def go_on(folder: str, options: dict[str, Any]) -> None:
        from samedevice.cli.seeds import SeedRun, default_jobs, train_seeds
        from samedevice.cli.training import Opener, train_to_the_end
        from samedevice.runs.folder import RunFolder

        if RunFolder(folder).is_tuning:
            given = {k: options[k] for k in options if k not in ("device", "track") or not simulate}
            if simulate and "out" in given:
                folder = str(RunFolder(folder).copy_search_to(given.pop("out")))
            search = partial(samedevice.resume_tuning, folder, env, trust_code=trust_code, **given)
            tune_to_the_end(search, folder)
            return
        out, seeds, runs = options.get("out") or folder, RunFolder(folder).seeds(), []
        for source, target in [(str(s), str(Path(out, s.name))) for s in seeds] or [(folder, out)]:
            own = options | {"out": target} if "out" in options else options
            given = {"trust_code": trust_code, "config": config._replace(options=own)}
            start, resume = (Opener("resume", each, env, **given) for each in (source, target))
            runs.append(SeedRun(start, resume, target))
        with warnings_filter("ignore"):  # the resume itself gives them
            manifest = RunFolder(seeds[0] if seeds else folder).newest().manifest
        merged = manifest.options | options
        with naming_lines(config.where):
            if seeds:
                train_seeds(runs, merged, jobs or default_jobs(merged, manifest.env.source or ""))
            else:
                train_to_the_end(*runs[0], merged)

    # The stored options may need several GPUs, and simulated ones cost nothing.
    return run(job, options, simulate=simulate, gpus_wanted=MAX_SIMULATED_GPUS)
