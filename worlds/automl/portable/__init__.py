"""The code that a fitted model needs in order to predict.

The source of these modules is joined into one and stored in model.pkl. They must import nothing
of townsim's but each other, and each such import must fit on one line.
"""
