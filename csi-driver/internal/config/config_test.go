// Tests of the configuration file: accepted forms, and mistakes that stop the driver.

package config

import (
	"strings"
	"testing"
)

func TestFilesFromAnyEditorAreRead(t *testing.T) {
	for text, want := range map[string]Bytes{
		"":            128 << 20,
		"# nothing\n": 128 << 20,
		"profiles:\n": 128 << 20,
		"\ufeff---\r\nprofiles: {}\r\nmemoryPerVolume: 1.5Gi\r\n": 3 << 29,
		"memoryPerVolume: 2000000":                                2e6,
	} {
		if config, err := Parse([]byte(text)); err != nil || config.MemoryPerVolume != want {
			t.Errorf("%q: got %v, %v; want %v", text, config, err, want)
		}
	}
}

func TestAPatternMayRequireTheSlashThatAPrefixDrops(t *testing.T) {
	attribute := Attribute{Kind: "prefix", Pattern: "team/.*"}
	for given, want := range map[string]string{"team/": "team", "/team/a/": "team/a", "other/": "", "team/../other": ""} {
		if found, _ := attribute.normalize(given, false); found != want {
			t.Errorf("%q: got %q, want %q", given, found, want)
		}
	}
}

func TestAnEndpointWithABadPathIsToldHowToWriteIt(t *testing.T) {
	_, err := cleanEndpoint("https://cloud.test/dav/files/José Núñez", []string{"https"}, true)
	if err == nil || !strings.Contains(err.Error(), "/my%20files") {
		t.Errorf("got %v", err)
	}
}

func TestNullEntriesAreOmitted(t *testing.T) {
	config, err := Parse([]byte(`{inlineEndpoints: [null], profiles: {p: {program: d, memory: {default: 8Mi},
		args: [null, "{{.to}}"], env: {A: null}, attributes: {to: {schemes: [http]}}}}}`))
	if err != nil {
		t.Fatal(err)
	}
	if _, err := config.ResolveAttributes(config.Profiles["p"], map[string]string{"to": "http://127.0.0.1"}, true); err == nil {
		t.Error("an empty entry allowed an endpoint")
	}
	command, err := config.Profiles["p"].Render(Values{"to": ""}, Limits{Memory: 8 << 20}, "")
	if err != nil || len(command.Argv) != 1 || len(command.Env) != 0 {
		t.Errorf("got %v, %v; want the program alone", command, err)
	}
}

func TestErrorsNameTheInvalidKeyOrLine(t *testing.T) {
	profile := func(keys string) string {
		return "profiles:\n  p: {program: d, memory: {default: 8Mi}, " + keys + "}"
	}
	for text, want := range map[string]string{
		"\nprofile: {}":                                     `line 2: unknown key "profile"`,
		profile("arg: []"):                                  `line 2: unknown key "arg"`,
		"profiles: [":                                       "line 1",
		"profiles: {}\n---\nprofiles: {}":                   "more than one",
		"profiles: {}\nprofiles: {}":                        "already defined",
		"memoryPerVolume: 64m":                              `line 1: "64m" is not a size`,
		"memoryPerVolume: [1]":                              "a single value",
		"memoryPerVolume: 0":                                "memoryPerVolume: is 0",
		"namespaceSharePercent: 101":                        "from 1 to 100",
		"nodeDirectorySize: {max: 1Mi}":                     "nodeDirectorySize: 64Mi is out of bounds",
		"inlineEndpoints: [s3.store.test]":                  "is not like https://",
		"profiles: {P: {}}":                                 `"P" is not a valid name`,
		"profiles: {p: null}":                               "profiles.p.program: is missing",
		"profiles: {p: {program: d}}":                       "profiles.p.memory: has no default",
		"profiles: {p: {program: '{{.a}}'}}":                "program: must not be a template",
		profile("flush: ['{{.fsGroup}}']"):                  "flush: the first word",
		profile("args: ['{{.bucket}}']"):                    `profiles.p.args: template: {{.bucket}}`,
		profile("args: ['{{']"):                             "line 2: template",
		profile("env: {A: '{{if .fsGroup}}{{.b}}{{end}}'}"): "profiles.p.env.A",
		profile("user: {gid: 7}"):                           "has a gid but no uid",
		profile("user: nobody"):                             "user: give a number",
		profile("user: {id: 7}"):                            `unknown key "id"`,
		profile("user: 7, capabilities: [CHOWN]"):           "only a root daemon",
		profile("user: {uid: -1}"):                          "line 2",
		profile("user: {uid: 7}, capabilities: [CHOWN]"):    "only a root daemon",
		profile("capabilities: [SYS_ADMN]"):                 `"SYS_ADMN" is not a capability`,
		profile("capabilities: []"):                         "cannot mount without SYS_ADMIN",
		profile("cache: kept"):                              "add a flush command",
		profile("cache: yes"):                               "kept or disposable",
		profile("grace: 25h"):                               "up to 24h",
		profile("startTimeout: -1s"):                        "startTimeout: give a duration",
		profile("report: ['{{.fsGroup}}']"):                 "report: the first word",
		profile("cacheSize: {max: 1Gi}"):                    "cacheSize: has no default",
		profile("destination: '{{.memoryMiB}}'"):            "profiles.p.destination",
		profile("attributes: {a: {kind: url}}"):             "must be one of: bucket, container, duration, folder, mode, path, prefix",
		profile("cpu: {limit: 1Gi}"):                        "not an amount of CPU",
		profile("clusterDNS: true"):                         "runtime: is missing",
		profile("caBundle: /etc/ca.crt"):                    "give PEM text",
		profile("secrets: {ca.crt: {}}"):                    "the driver writes that file",
		profile("attributes: {a: {}}"):                      "attributes.a: give exactly one",
		profile("attributes: {a: {pattern: 'a)|(b'}}"):      "attributes.a: error parsing regexp",
		profile("attributes: {a: {max: 3, default: 4}}"):    "attributes.a: the default is invalid",
		profile("attributes: {fsGroup: {pattern: a}}"):      "attributes.fsGroup: use letters",
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}
