"""The scikit-learn estimators and their error bars."""
