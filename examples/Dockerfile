# The image for kuberay-job.yaml. From the top of a checkout: docker build -f examples/Dockerfile -t rollcast:0.2.0 .
FROM rayproject/ray:2.61.0-py311-cpu
RUN sudo apt-get update -qq && sudo apt-get install -y -qq libosmesa6
COPY --chown=ray . /home/ray/rollcast
# Add your simulator to this one command, so that pip chooses a NumPy and a MuJoCo that fit it.
RUN pip install "/home/ray/rollcast[box2d,mujoco,s3]" ray==2.61.0
WORKDIR /home/ray/rollcast
