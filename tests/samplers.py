from liveloop_policies.families import make_samplers


def make_sampler(config):
    return make_samplers({"policy": config})["policy"]
