config_paths: [nemo_gym/sandbox/providers/opensandbox/configs/opensandbox.yaml]
leaky:
  resources_servers:
    leaky:
      entrypoint: app.py
      domain: other
leaky_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: leaky}
      model_server: {type: responses_api_models, name: policy_model}
