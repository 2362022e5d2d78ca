"""What does it cost to train on each batch several times?"""

from estimators import Comparison
from results import record
from short_recovery import case_parser

from infoprune.stages.training.replay import REPLAYS

if __name__ == "__main__":
    parser = case_parser(__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--times", type=int, nargs="+", default=[REPLAYS, 1], help="the steps for each batch")
    options = parser.parse_args()
    for seed in options.seeds:
        comparison = Comparison(options, seed)
        cuts = comparison.cuts(comparison.pricing.settings.score)
        for times in options.times:
            name, teacher = f"{options.steps}-steps-{times}", comparison.bench.teacher()
            row = {
                "Model": comparison.case.title,
                "Steps": options.steps,
                "Steps a batch": times,
                "Seed": seed,
            }
            record("replay", row | comparison.recovered(name, cuts, options.steps, teacher, times), keys=4)
