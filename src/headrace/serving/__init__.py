"""`headrace serve`: a saved recommender behind HTTP.

    routes -> messages -> RequestBatcher -> Service -> LiveModel -> Recommender.predict
                                                           |
                                                      StateStore: posted events and items

The event loop only parses and replies. Requests that arrive while the model is busy form its next batch.
"""
