// The address of a store: how a volume may write it, and which ones an inline volume may name.

package config

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Scheme, host, port and path. None can end an item of an option list.
var endpoint = regexp.MustCompile(
	`^([a-z][a-z0-9]*)://([A-Za-z0-9][A-Za-z0-9._-]*|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?((?:/[A-Za-z0-9._~%-]+)*)/?$`)

func (a Attribute) cleanEndpoint(value string) (string, error) {
	scheme, rest, hasScheme := strings.Cut(strings.TrimRight(value, "/"), "://")
	if !hasScheme {
		scheme, rest = a.Schemes[0], scheme
	}
	if scheme = strings.ToLower(scheme); scheme == "sftp" && !slices.Contains(a.Schemes, scheme) {
		scheme = "ssh"
	}
	parts := endpoint.FindStringSubmatch(scheme + "://" + rest)
	isAllowed := parts != nil && slices.Contains(a.Schemes, scheme) && (a.AllowPath || parts[4] == "")
	// Of several schemes only https goes without saying, and only on its own port.
	if isAllowed && (hasScheme || len(a.Schemes) == 1 || scheme == "https" && parts[3] == "") {
		return parts[0], nil
	}
	form := strings.Join(a.Schemes, "://HOST[:PORT] or ") + "://HOST[:PORT]"
	if a.AllowPath {
		return "", fmt.Errorf("write it as %s, with no user", form)
	}
	return "", fmt.Errorf("write it as %s, with no user or path", form)
}

// EndpointPattern is an endpoint in whose host a * stands for letters, digits and dashes, and never a dot.
type EndpointPattern struct {
	expression *regexp.Regexp
}

func (p *EndpointPattern) UnmarshalYAML(node *yaml.Node) error {
	return decodeScalar(node, p, func(text string) (EndpointPattern, error) {
		if !endpoint.MatchString(strings.ReplaceAll(text, "*", "x")) || strings.Index(text, "*") == 0 {
			return EndpointPattern{}, fmt.Errorf("%q is not like https://s3.example.com or http://*.example.com:9000", text)
		}
		quoted := strings.ReplaceAll(regexp.QuoteMeta(strings.TrimSuffix(text, "/")), `\*`, `[a-z0-9-]+`)
		expression, err := regexp.Compile(`(?i)^` + quoted + `/?$`)
		return EndpointPattern{expression}, err
	})
}
