// Templates for a profile's command line. Each template yields at most one argument, and no shell is
// involved.

package config

import (
	"fmt"
	"strings"
	"text/template"

	"go.yaml.in/yaml/v3"
)

// Values are the fields of a template, such as {{.bucket}}.
type Values map[string]any

// Has reports whether an attribute has a value, and is not a switch that is off.
func (v Values) Has(name string) bool {
	return v[name] != nil && v[name] != "" && v[name] != "false"
}

// Template is a Go text/template. An argument or variable whose template yields nothing is omitted.
type Template struct {
	text   string
	parsed *template.Template
}

// Command holds a profile's rendered templates.
type Command struct {
	Argv, Flush, Report []string
	Env                 map[string]string
	// Create and Delete make and remove a claim's folder. They run with ClaimEnv.
	Create, Delete []string
	ClaimEnv       map[string]string
	// Destination is the profile's rendered destination. It defaults to all of the volume's attributes.
	Destination string
}

// Limits are a volume's sizes. Cache is 0 if the cache is unlimited.
type Limits struct {
	Memory, Cache Bytes
	// ReadCache is disk space on top of Cache.
	ReadCache Bytes
}

const templateAsProgram = "the first word must not be a template, because a volume may not choose the program"

func choosesProgram(argv []Template) bool {
	return len(argv) > 0 && !argv[0].isLiteral()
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

func (t Template) isEmpty() bool {
	return t.text == ""
}

func (t Template) isLiteral() bool {
	return t.text != "" && !strings.Contains(t.text, "{{")
}

func (t Template) render(values Values) (string, error) {
	// The template was null in YAML, which is how Helm values remove a variable.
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

// renderEnv removes each variable whose template yields nothing.
func renderEnv(into map[string]string, templates map[string]Template, values Values) error {
	for name, template := range templates {
		value, err := template.render(values)
		if err != nil {
			return fmt.Errorf("env.%s: %w", name, err)
		}
		if into[name] = value; value == "" {
			delete(into, name)
		}
	}
	return nil
}
