careless:
  resources_servers:
    careless:
      entrypoint: app.py
      domain: other
      judge_model_server: {type: responses_api_models, name: some_judge}
careless_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: careless}
      model_server: {type: responses_api_models, name: policy_model}
