site_name: liveloop
site_description: A model server that learns from its own traffic.
# With plain files for pages, the built site also opens from a folder.
use_directory_urls: false

theme:
  name: readthedocs
  highlightjs: false # it would be loaded from another host
  navigation_depth: 2
extra_css: [site/tables.css]
hooks: [docs/site/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

markdown_extensions:
  - toc:
      permalink: "#"

# scripts/docs builds with --strict, under which a warning is an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Guides:
      - Try it on my data: guides/try-it.md
      - Switch from vllm serve: guides/from-vllm.md
      - Connect feedback: guides/feedback.md
      - Train an agent: guides/agent.md
      - Control a simulator or a robot: guides/control.md
      - Pictures and video: guides/pictures.md
      - Run it in production: guides/production.md
      - When it is not learning: guides/not-learning.md
  - Serve a language model:
      - models.md
      - memory.md
      - vllm.md
      - vllm-serve.md
      - tools.md
      - choices.md
      - images.md
      - conversations.md
      - weights.md
  - Give feedback:
      - rewards.md
      - reward-functions.md
      - distillation.md
      - next-message.md
      - teacher.md
      - learn.md
      - rehearse.md
  - Tune the training:
      - training.md
      - replay.md
      - losses.md
      - guards.md
      - distributed.md
  - Control a robot, a game or a shop:
      - control.md
      - control-rewards.md
      - spaces.md
      - changing-spaces.md
      - robots.md
      - shop.md
      - own-network.md
      - demonstrations.md
      - control-training.md
      - sac.md
      - decision-transformer.md
  - Make pictures and video:
      - diffusion.md
      - diffusion-training.md
      - workflows.md
  - See whether it is better:
      - dashboard.md
      - verdict.md
      - explore.md
      - compare.md
      - monitoring.md
      - trackers.md
  - Release and roll back:
      - releases.md
      - declines.md
      - gates.md
  - Operate it:
      - deployment.md
      - operations.md
      - storage.md
      - access.md
      - archive.md
      - privacy.md
      - gpu-check.md
  - Look something up:
      - glossary.md
      - commands.md
      - config.md
      - client.md
      - api.md
      - responses.md
      - anthropic.md
      - vllm-compatibility.md
      - grpc.md
      - formats.md
  - Evaluate the project:
      - benchmarks.md
      - limits.md
      - contributing.md
