// Package kube makes the few calls to the Kubernetes API that a node's pods need. client-go would double their memory.
package kube

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// AccountDir is where a pod finds its service account's token and the cluster's CA.
const AccountDir = "/var/run/secrets/kubernetes.io/serviceaccount"

// Client calls the API server as the pod's service account.
type Client struct {
	server, tokenFile string
	http              *http.Client
}

type object = map[string]any

// statusError is a refusal by the API server.
type statusError struct {
	code int
	text string
}

func (e *statusError) Error() string { return e.text }

// HasStatus reports whether the API server answered with one of the HTTP codes.
func HasStatus(err error, codes ...int) bool {
	var refusal *statusError
	return errors.As(err, &refusal) && slices.Contains(codes, refusal.code)
}

// New takes the values of KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT.
func New(host, port, accountDir string) (*Client, error) {
	if host == "" || port == "" {
		return nil, errors.New("KUBERNETES_SERVICE_HOST or KUBERNETES_SERVICE_PORT is not set; API access needs a pod")
	}
	authority, err := os.ReadFile(filepath.Join(accountDir, "ca.crt"))
	if err != nil {
		return nil, fmt.Errorf("%w; API access needs automountServiceAccountToken", err)
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(authority) {
		return nil, fmt.Errorf("%s/ca.crt has no certificate; check the ConfigMap kube-root-ca.crt", accountDir)
	}
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}
	return &Client{
		server:    "https://" + net.JoinHostPort(host, port),
		tokenFile: filepath.Join(accountDir, "token"),
		http:      &http.Client{Transport: transport, Timeout: 15 * time.Second},
	}, nil
}

func (c *Client) call(ctx context.Context, method, path string, body, reply any) error {
	// Read the token for each call, because kubelet rotates it.
	token, err := os.ReadFile(c.tokenFile)
	if err != nil {
		return err
	}
	var text []byte
	if body != nil {
		if text, err = json.Marshal(body); err != nil {
			return err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, c.server+path, bytes.NewReader(text))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(string(token)))
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/strategic-merge-patch+json")
	}
	response, err := c.http.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch {
	case response.StatusCode >= 300:
		var status struct{ Message string }
		// A proxy's answer has no message, and its code says enough.
		_ = json.NewDecoder(io.LimitReader(response.Body, 1<<16)).Decode(&status)
		return &statusError{response.StatusCode, fmt.Sprintf("%s %s: %s: %.512s", method, path, response.Status, status.Message)}
	case reply != nil:
		return json.NewDecoder(response.Body).Decode(reply)
	}
	return nil
}

// Get decodes the object or list at a path.
func (c *Client) Get(ctx context.Context, path string, reply any) error {
	return c.call(ctx, http.MethodGet, path, nil, reply)
}

// SetMemoryRequest resizes a container in place.
func (c *Client) SetMemoryRequest(ctx context.Context, namespace, pod, container, memory string) error {
	resized := object{"name": container, "resources": object{"requests": object{"memory": memory}}}
	path := "/api/v1/namespaces/" + url.PathEscape(namespace) + "/pods/" + url.PathEscape(pod) + "/resize"
	return c.call(ctx, http.MethodPatch, path, object{"spec": object{"containers": []object{resized}}}, nil)
}

// RemoveTaint removes all taints with the key from a node. It fails if the node is changed concurrently.
func (c *Client) RemoveTaint(ctx context.Context, name, key string) error {
	var node struct {
		Metadata struct{ ResourceVersion string }
		Spec     struct{ Taints []object }
	}
	path := "/api/v1/nodes/" + url.PathEscape(name)
	if err := c.call(ctx, http.MethodGet, path, nil, &node); err != nil {
		return err
	}
	var kept []object
	for _, taint := range node.Spec.Taints {
		if taint["key"] != key {
			kept = append(kept, taint)
		}
	}
	if len(kept) == len(node.Spec.Taints) {
		return nil
	}
	patch := object{"metadata": object{"resourceVersion": node.Metadata.ResourceVersion}, "spec": object{"taints": kept}}
	return c.call(ctx, http.MethodPatch, path, patch, nil)
}

// fromCache lets the API server answer without etcd.
const fromCache = "?resourceVersion=0"

// ClaimOf returns the name of the claim in a namespace that a PersistentVolume is bound to.
func (c *Client) ClaimOf(ctx context.Context, volume, namespace string) (string, error) {
	var found struct {
		Spec struct {
			ClaimRef struct{ Namespace, Name string }
		}
	}
	if err := c.call(ctx, http.MethodGet, "/api/v1/persistentvolumes/"+url.PathEscape(volume), nil, &found); err != nil {
		return "", err
	}
	if found.Spec.ClaimRef.Namespace != namespace {
		return "", fmt.Errorf("the PersistentVolume %s is bound to no claim in the namespace %s", volume, namespace)
	}
	return found.Spec.ClaimRef.Name, nil
}

// ClaimAnnotations returns the annotations of a PersistentVolumeClaim.
func (c *Client) ClaimAnnotations(ctx context.Context, namespace, name string) (map[string]string, error) {
	var claim struct {
		Metadata struct{ Annotations map[string]string }
	}
	path := "/api/v1/namespaces/" + url.PathEscape(namespace) + "/persistentvolumeclaims/" + url.PathEscape(name)
	err := c.call(ctx, http.MethodGet, path+fromCache, nil, &claim)
	return claim.Metadata.Annotations, err
}

// Warning is an Event about a pod's volume.
type Warning struct {
	Namespace, Pod, PodUID string
	Volume                 string
	Component, Node        string
	Reason, Message        string
	Time                   time.Time
}

// Warn creates an Event. Its name is a hash of what happened and when, so a repeated call creates no duplicate, even
// if the advice in its message has changed.
func (c *Client) Warn(ctx context.Context, w Warning) error {
	digest := sha256.Sum256(fmt.Appendln(nil, w.PodUID, w.Volume, w.Reason, w.Time.UnixNano()))
	when := w.Time.UTC().Format(time.RFC3339)
	err := c.call(ctx, http.MethodPost, "/api/v1/namespaces/"+url.PathEscape(w.Namespace)+"/events", object{
		"metadata":       object{"name": fmt.Sprintf("%s.%.12x", w.Component, digest)},
		"involvedObject": object{"apiVersion": "v1", "kind": "Pod", "namespace": w.Namespace, "name": w.Pod, "uid": w.PodUID},
		"source":         object{"component": w.Component, "host": w.Node},
		"type":           "Warning",
		"reason":         w.Reason,
		"message":        fmt.Sprintf("Volume %s: %s", w.Volume, w.Message),
		"count":          1,
		"firstTimestamp": when,
		"lastTimestamp":  when,
	}, nil)
	if HasStatus(err, http.StatusConflict) {
		return nil
	}
	return err
}
