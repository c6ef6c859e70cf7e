"""The README's figures, which are read from the manual's tables. Each is for default settings."""

import textwrap

from benchmarks import pages

TABLES = ("speed.beside_loops", "calibration.exact_laws", "rare_events.hidden", "control.through_a_crash")


def text():
    speed, calibration, hidden, crash = map(pages.rows_of, TABLES)
    default_call = calibration[0]
    (outcomes,) = hidden
    models = sum(int(outcomes[column]) for column in ("converged and right", "converged and wrong", "unconverged"))
    riccati, _, trained = crash
    sentences = [
        f"The true error was within twice the estimate in {default_call['within twice the estimate']} of "
        f"{default_call['laws']} default calls on models with exact laws, and {default_call['converged']} converged.",
        f"Of {models} models whose mean comes from a hidden outcome with a chance of 10⁻⁹ to 10⁻⁴, the default call "
        f"was converged and right on {outcomes['converged and right']}.",
        f"Training a cart-pole's network through its crashes took {trained['seconds']} s on one core. It raised the "
        f"CVaR of the worst tenth to {trained['CVaR']}, where Riccati's gain has {riccati['CVaR']}.",
    ]
    bullets = [textwrap.fill(one, 120, initial_indent="- ", subsequent_indent="  ") for one in sentences]
    return pages.as_table(speed) + "\n\n" + "\n".join(bullets)
