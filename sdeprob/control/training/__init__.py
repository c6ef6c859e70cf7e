"""Training a policy by gradients, in any dimension.

`loop.py` takes the steps. Their gradient comes from `pathwise.py` where a path's return is continuous in the policy,
and otherwise from `generator.py`, by the formula of `gains.py` and the network of `critic.py`. `first_policy.py` says
where training starts.
"""
