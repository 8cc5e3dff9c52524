{{- with .Values.exampleWorker }}
{{- if .enabled }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "tensord.metadata" (dict "root" $ "role" "worker") | nindent 2 }}
spec:
  automountServiceAccountToken: false
  # It must land on a node that has a daemon.
  nodeSelector: {{ toJson $.Values.node.nodeSelector }}
  tolerations: {{ toJson $.Values.node.tolerations }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 7401
    runAsGroup: 7401
    # This is what admits it to the socket.
    supplementalGroups: [{{ int $.Values.gid }}]
    {{- with $.Values.seLinuxOptions }}
    seLinuxOptions: {{ toJson . }}
    {{- end }}
  containers:
    - name: worker
      image: {{ required "set exampleWorker.image" .image | quote }}
      command:
        - python
        - -c
        - |
          import signal, sys, tensord, tensord.transformers
          from transformers import AutoModelForCausalLM, AutoTokenizer

          # The node's daemon may still be starting.
          client = tensord.connect(wait=300)
          # The weights come through the socket, and the rest from the volume.
          model = tensord.transformers.from_pretrained(
              AutoModelForCausalLM, "/model", checkpoint=sys.argv[1], client=client, dtype="f32"
          )
          tokenizer = AutoTokenizer.from_pretrained("/model")
          tokens = model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=8)
          print("generated:", tokenizer.decode(tokens[0]), flush=True)
          signal.signal(signal.SIGTERM, lambda *_: sys.exit())
          signal.pause()
        - {{ required "set exampleWorker.checkpoint" .checkpoint | quote }}
      # The uid has no entry in the image's /etc/passwd, where torch would look for a name.
      env:
        - {name: USER, value: worker}
        - {name: HOME, value: /tmp}
      securityContext:
        {{- include "tensord.confined" . | nindent 8 }}
        capabilities: {drop: [ALL]}
      volumeMounts:
        # The folder, not the socket, which a restarted daemon makes anew.
        - {name: tensord, mountPath: /run/tensord, readOnly: true}
        - {name: files, mountPath: /model, readOnly: true}
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: tensord
      hostPath: {path: {{ $.Values.node.socketFolder | quote }}, type: DirectoryOrCreate}
    - name: files
      {{- .files | default nil | required "set exampleWorker.files" | toYaml | nindent 6 }}
    - name: tmp
      emptyDir: {}
{{- end }}
{{- end }}
