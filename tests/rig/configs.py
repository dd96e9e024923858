from nemo_rl.config.schema import Config


def make_config(*layers):
    """Dotted keys over the defaults, without Hydra, which takes a tenth of a second."""
    values = {}
    for key, value in (item for layer in layers for item in layer.items()):
        *sections, name = key.split(".")
        target = values
        for section in sections:
            target = target.setdefault(section, {})
        target[name] = value
    return Config.model_validate(values)
