// Endpoints: their accepted spellings, and the allowlist for inline volumes.

package config

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// endpoint captures the scheme, host, port and path. It allows no comma, which would end an item of an option
// list.
var endpoint = regexp.MustCompile(
	`^([a-z][a-z0-9]*)://([A-Za-z0-9][A-Za-z0-9._-]*|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?((?:/[A-Za-z0-9._~%@+-]+)*)/?$`)

func cleanEndpoint(value string, schemes []string, allowPath bool) (string, error) {
	scheme, rest, hasScheme := strings.Cut(strings.TrimRight(value, "/"), "://")
	if !hasScheme {
		scheme, rest = schemes[0], scheme
	}
	if scheme = strings.ToLower(scheme); scheme == "sftp" && !slices.Contains(schemes, scheme) {
		scheme = "ssh"
	}
	parts := endpoint.FindStringSubmatch(scheme + "://" + rest)
	isAllowed := parts != nil && slices.Contains(schemes, scheme) && (allowPath || parts[4] == "")
	// If several schemes are allowed, only https on its default port may be left out.
	if isAllowed && (hasScheme || len(schemes) == 1 || scheme == "https" && parts[3] == "") {
		return parts[0], nil
	}
	form := strings.Join(schemes, "://HOST[:PORT] or ") + "://HOST[:PORT]"
	if allowPath {
		return "", fmt.Errorf("write it as %s, with no user; a path may follow, percent-encoded as in /my%%20files", form)
	}
	return "", fmt.Errorf("write it as %s, with no user or path", form)
}

// EndpointPattern matches endpoints. A * in its host matches letters, digits and dashes, but not a dot.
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

func (p EndpointPattern) matches(endpoint string) bool {
	return p.expression.MatchString(endpoint)
}
