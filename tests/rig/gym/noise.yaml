noise:
  resources_servers:
    noise:
      entrypoint: app.py
      domain: other
      judge_api_key: null
noise_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: noise}
      model_server: {type: responses_api_models, name: policy_model}
