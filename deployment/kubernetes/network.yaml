apiVersion: v1
kind: Service
metadata:
  name: voxpool
spec:
  selector:
    app: voxpool
  ports:
    - name: http
      port: 80
      targetPort: http
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: voxpool
  annotations: # another controller needs the same in its own words
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: 32m
    # A whole file sends nothing until it is done, and a WebSocket may be silent for long.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
spec:
  ingressClassName: nginx
  tls:
    - hosts: [speech.example]
      secretName: voxpool-tls
  rules:
    - host: speech.example
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: voxpool
                port:
                  name: http
