"""The probe-stability experiment: estimators, predictors and the ground truth under shift."""
