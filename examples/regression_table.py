"""A logistic regression of votes in the 1996 American National Election Study, with its errors.

The data is the copy that statsmodels ships, and statsmodels' own answer is printed for comparison.
"""

import numpy as np
import pytensor
import pytensor.tensor as pt
import statsmodels.api as sm

import downhill

survey = sm.datasets.anes96.load_pandas().data
columns = ["selfLR", "age", "educ", "income", "popul"]

intercept, *slopes = (pytensor.shared(np.array(0.0), name) for name in ["intercept", *columns])
log_odds = intercept + sum(slope * pt.dvector(slope.name) for slope in slopes)
loss = pt.softplus((1 - 2 * pt.dvector("vote")) * log_odds).sum()

result = downhill.minimize(loss, survey)  # inputs find their columns by name
print(result.summary("likelihood"))

peer = sm.Logit(survey["vote"], sm.add_constant(survey[columns])).fit(disp=False)
errors = list(result.standard_errors("likelihood").values())
print(f"largest relative difference from statsmodels: {abs(errors / peer.bse - 1).max():.0e}")
