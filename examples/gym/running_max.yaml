running_max:
  resources_servers:
    running_max:
      entrypoint: app.py
      domain: math
running_max_agent:
  responses_api_agents:
    gymnasium_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: running_max}
      model_server: {type: responses_api_models, name: policy_model}
