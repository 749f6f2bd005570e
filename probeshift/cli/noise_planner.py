"""`probeshift sigma`: the noise level that the paper's regret bound suggests."""

from typing import Annotated

import typer

from probeshift.cli.output import JsonFlag, print_json, print_stdout
lazy from probeshift.experiments.private_best_of_n.noise_planner import compute_noise_plan


def suggest_sigma(
    error: Annotated[float, typer.Option(help="The reward model's error e, on the scaled reward.")],
    coverage: Annotated[
        float,
        typer.Option(
            help="The coverage coefficient C of the ideal policy under the base policy; at least 1."
        ),
    ],
    sensitivity: Annotated[
        float, typer.Option(help="Maximum change in a scaled reward from one protected unit.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Suggest PrivBoN's sigma, and its epsilon, from a reward model's error."""

    plan = compute_noise_plan(error, coverage, sensitivity)
    if as_json:
        print_json(plan)
        return
    print_stdout(f"sigma*        {plan.sigma:.3g}")
    print_stdout(f"epsilon*      {plan.epsilon:.3g} per query, if the sensitivity is {plan.sensitivity:g}")
    print_stdout(f"regret bound  {plan.regret_bound:.3g}")
    print_stdout(plan.caveat)
