"""`evaluate`: how well a Recommender's predictions match later data, beside baselines and slice by slice."""
