name: nemo_gym
