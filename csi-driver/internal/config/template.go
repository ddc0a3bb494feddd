// Filling in a profile's command line. A template yields one argument at most, and no shell reads it.

package config

import (
	"fmt"
	"maps"
	"net/url"
	"strings"
	"text/template"

	"go.yaml.in/yaml/v3"
)

// Values are the fields of a template, such as {{.bucket}}.
type Values map[string]any

// Template is Go's text/template. One that yields nothing is left out.
type Template struct {
	text   string
	parsed *template.Template
}

// Command is a profile's templates, filled in.
type Command struct {
	Argv, Flush, Report []string
	Env                 map[string]string
	// Destination is the profile's, or else all of the volume's attributes.
	Destination string
}

// Limits are the sizes that a volume has chosen. Its cache may have none.
type Limits struct {
	Memory, Cache Bytes
}

var functions = template.FuncMap{
	"div": func(a, b int) int { return max(1, a/max(1, b)) },
	"mul": func(a, b int) int { return a * b },
}

func (t *Template) UnmarshalYAML(node *yaml.Node) error {
	return decodeScalar(node, t, func(text string) (Template, error) {
		parsed, err := template.New(text).Option("missingkey=error").Funcs(functions).Parse(text)
		return Template{text, parsed}, err
	})
}

func (t Template) isLiteral() bool {
	return t.text != "" && !strings.Contains(t.text, "{{")
}

func (t Template) render(values Values) (string, error) {
	// YAML's null, by which Helm's values take a variable away.
	if t.parsed == nil {
		return "", nil
	}
	var text strings.Builder
	err := t.parsed.Execute(&text, values)
	return text.String(), err
}

func renderAll(words []string, templates []Template, values Values) ([]string, error) {
	for _, template := range templates {
		word, err := template.render(values)
		if err != nil {
			return nil, err
		}
		if word != "" {
			words = append(words, word)
		}
	}
	return words, nil
}

// Render takes what [Config.Admit] returned, the volume's limits, and the pod's fsGroup if it has one.
func (p Profile) Render(attributes Values, limits Limits, fsGroup string) (command Command, err error) {
	values := Values{"memoryMiB": int(limits.Memory >> 20), "cacheMiB": int(limits.Cache >> 20), "fsGroup": fsGroup, "caBundle": ""}
	if p.CABundle != "" {
		values["caBundle"] = "$(MOUNTWARDEN_SECRETS)/" + CABundleFile
	}
	maps.Copy(values, attributes)

	if command.Argv, err = renderAll([]string{p.Program}, p.Args, values); err != nil {
		return Command{}, fmt.Errorf("args: %w", err)
	}
	if command.Flush, err = renderAll(nil, p.Flush, values); err != nil {
		return Command{}, fmt.Errorf("flush: %w", err)
	}
	if command.Report, err = renderAll(nil, p.Report, values); err != nil {
		return Command{}, fmt.Errorf("report: %w", err)
	}
	if command.Destination, err = p.destination(attributes); err != nil {
		return Command{}, fmt.Errorf("destination: %w", err)
	}
	command.Env = map[string]string{}
	for name, template := range p.Env {
		value, err := template.render(values)
		if err != nil {
			return Command{}, fmt.Errorf("env.%s: %w", name, err)
		}
		if value != "" {
			command.Env[name] = value
		}
	}
	return command, nil
}

// An optional attribute that is added to a profile changes no volume's destination.
func (p Profile) destination(attributes Values) (string, error) {
	if p.Destination.text != "" {
		return p.Destination.render(attributes)
	}
	given := url.Values{}
	for name := range p.Attributes {
		if value := fmt.Sprint(attributes[name]); value != "" {
			given.Set(name, value)
		}
	}
	return given.Encode(), nil
}
