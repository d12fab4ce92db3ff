"""XGBoost, LightGBM and CatBoost: their files, their fitted objects, and their own `predict`."""
