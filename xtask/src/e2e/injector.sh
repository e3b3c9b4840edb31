#!/bin/sh
# Answers one request as Zarf's injector would: a blob comes without Content-Length or Range.
read -r method path _
while read -r header && [ "${#header}" -gt 1 ]; do :; done
digest=$(cat /manifest-digest)
case $path in */blobs/*) digest=${path##*/} ;; esac
file=/blobs/${digest#sha256:}
size=$(stat -c %s "$file")

printf 'HTTP/1.1 200 OK\r\nConnection: close\r\nDocker-Content-Digest: %s\r\n' "$digest"
case $path in
*/blobs/*)
  printf 'Transfer-Encoding: chunked\r\n\r\n%x\r\n' "$size"
  cat "$file"
  printf '\r\n0\r\n\r\n'
  ;;
*)
  printf 'Content-Type: application/vnd.oci.image.manifest.v1+json\r\nContent-Length: %s\r\n\r\n' "$size"
  [ "$method" = HEAD ] || cat "$file"
  ;;
esac
