"""placeholder until the estimator settles"""

estimate_fit = estimate_prediction = None
