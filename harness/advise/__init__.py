"""Which optimization profiles serve a model's traffic best."""
