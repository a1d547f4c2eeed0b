"""Smoking and lung cancer in eight Chinese cities: a hierarchical model, checked against NUTS.

The counts are from Z. Liu (1992), "Smoking and lung cancer in China", International Journal of
Epidemiology 21, 197-201, as statsmodels distributes them.
"""

import numpy as np
import pymc as pm

import downhill

#: The smokers among the cases and among the controls, and then the non-smokers.
COUNTS = {
    "Beijing": [126, 100, 35, 61],
    "Shanghai": [908, 688, 497, 807],
    "Shenyang": [913, 747, 336, 598],
    "Nanjing": [235, 172, 58, 121],
    "Harbin": [402, 308, 121, 215],
    "Zhengzhou": [182, 156, 72, 98],
    "Taiyuan": [60, 99, 11, 43],
    "Nanchang": [104, 89, 21, 36],
}
smokers, others = np.hsplit(np.array(list(COUNTS.values())), 2)

with pm.Model(coords={"city": list(COUNTS), "group": ["cases", "controls"]}) as model:
    mean, spread = pm.Normal("mean", 0, 2), pm.HalfNormal("spread", 1)
    level = pm.Normal("level", mean, spread, dims="city")  # the log odds that a control smokes
    effect = pm.Normal("effect", 0, 2)
    pm.Deterministic("odds_ratio", pm.math.exp(effect))
    log_odds = level[:, None] + effect * np.array([1, 0])
    pm.Binomial("y", smokers + others, logit_p=log_odds, observed=smokers, dims=("city", "group"))

    draws = {
        method: downhill.pymc.fit(method=method, random_seed=0, progress=False).sample(4000)
        for method in ("advi", "fullrank_advi", "laplace")
    }
    draws["NUTS"] = pm.sample(2000, chains=2, cores=1, random_seed=0, progressbar=False)

NAMES = ["odds_ratio", "mean", "spread"]
print(" " * 14, *(f"{name:>14}" for name in NAMES))
for method, data in draws.items():
    columns = [data.posterior[name].values for name in NAMES]
    print(f"{method:14}", *(f"{x.mean():6.3f} ± {x.std():.3f}" for x in columns))

ours, exact = (draws[method].posterior for method in ("fullrank_advi", "NUTS"))
for name in [*NAMES, "level"]:
    error = abs(ours[name].mean(("chain", "draw")) - exact[name].mean(("chain", "draw")))
    assert (error < 0.2 * exact[name].std(("chain", "draw"))).all(), name
