# docker build -t mtnlg .
# docker run --rm mtnlg                                # the demo
# docker run --rm --shm-size 1g mtnlg make test
# docker run --rm -p 8000:8000 mtnlg mtnlg-serve openai-community/gpt2 --host 0.0.0.0
FROM python:3.11-bookworm

WORKDIR /mtnlg
COPY . .
RUN PIP_NO_CACHE_DIR=1 make setup
ENV PATH=/mtnlg/.venv/bin:$PATH

EXPOSE 8000 8001
CMD ["make", "demo"]
