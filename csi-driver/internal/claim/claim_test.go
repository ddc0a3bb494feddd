package claim

import (
	"fmt"
	"strings"
	"testing"

	"mountwarden.invalid/csi-driver/internal/config"
)

var settings = must(config.Parse([]byte(`profiles:
  store: {program: daemon, memory: {default: 8Mi}, claims: {attribute: prefix}, mountOptions: {only-dir: prefix},
    attributes: {bucket: {kind: bucket}, prefix: {kind: prefix, optional: true}, endpoint: {schemes: [https], optional: true}}}
  blobs: {program: daemon, memory: {default: 8Mi}, claims: {attribute: prefix},
    attributes: {container: {kind: container}, prefix: {kind: prefix, optional: true}}}
  server: {program: daemon, memory: {default: 8Mi}, claims: {attribute: path},
    attributes: {endpoint: {schemes: [ssh]}, path: {kind: path, optional: true}}}
  dav: {program: daemon, memory: {default: 8Mi}, claims: {attribute: path},
    attributes: {endpoint: {schemes: [https], allowPath: true}, path: {kind: folder, optional: true}}}
  locked: {program: daemon, memory: {default: 8Mi}, claims: {attribute: path}, secrets: {key: {unless: [anonymous]}},
    attributes: {path: {kind: path, optional: true}, anonymous: {kind: switch, optional: true}}}
  whole: {program: daemon, memory: {default: 8Mi}}`)))

var data = Claim{Namespace: "blue", Name: "data", VolumeName: "pvc-1", Node: "n1", Annotations: map[string]string{"keys": "mine", "bad": "../x"}}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// pairs parses "KEY=VALUE,KEY=VALUE". An @ stands for Kubernetes' key prefix.
func pairs(text string) map[string]string {
	parameters := map[string]string{}
	for pair := range strings.SplitSeq(strings.ReplaceAll(text, "@", "csi.storage.k8s.io/"), ",") {
		key, value, _ := strings.Cut(pair, "=")
		parameters[key] = value
	}
	return parameters
}

const inBucket = "profile=store,bucket=b,"

func TestAClaimsFolderIsBelowTheClasssOwn(t *testing.T) {
	for class, want := range map[string]string{
		inBucket + "prefix=":                                            "blue/data-pvc-1",
		inBucket + "prefix= /my team// \n":                              "my team/blue/data-pvc-1",
		inBucket + "prefix=a,pathTemplate=/ ${ pv.name }//./café/\r\n":  "a/pvc-1/café",
		inBucket + "pathTemplate=${pvc.namespace}/${pvc.name}":          "blue/data",
		inBucket + "pathTemplate=${pvc.namespace}_${pvc.name}":          "blue_data",
		inBucket + "prefix=a/x-${pvc.namespace}/${pvc.name}":            "a/x-blue/data",
		inBucket + "prefix=${pvc.namespace}":                            "blue/blue/data-pvc-1",
		inBucket + "prefix=${pvc.namespace},pathTemplate=${pvc.name}":   "blue/data",
		inBucket + "@fstype=ext4,@controller-expand-secret-name=unused": "blue/data-pvc-1",
		"profile=server,endpoint=host,path=/":                           "/blue/data-pvc-1",
		"profile=server,endpoint=host,path=~":                           "blue/data-pvc-1",
		"profile=locked,anonymous=yes":                                  "blue/data-pvc-1",
		"localPath=/disk//claims/":                                      "/disk/claims/blue/data-pvc-1",
	} {
		volume, err := Plan(settings, pairs(class), nil, data)
		if err != nil {
			t.Errorf("%q: %v", class, err)
		} else if got := must(volume.OwnPlace(settings)).Path; got != want {
			t.Errorf("%q: got %q, want %q", class, got, want)
		}
	}
}

func TestAMistakeInAClassNamesItsCause(t *testing.T) {
	const name, namespace = "@node-publish-secret-name=", ",@node-publish-secret-namespace="
	for class, want := range map[string]string{
		"bucket=b":                            "no place to make folders in",
		"nfs=host:/export":                    "no place to make folders in",
		"localDevice=/dev/disk":               "localDevice cannot give each claim a folder",
		"profile=whole":                       "add the key claims",
		"profile=other":                       `unknown profile "other"`,
		"profile=store":                       "attribute bucket is missing; add it to the parameters",
		inBucket + "colour=red":               `attribute "colour" is not allowed`,
		inBucket + "@provisioner-secret=keys": "is unknown",
		inBucket + "endpoint=https://${pvc.name}.test":          "may choose only its folder",
		"profile=store,bucket=${pvc.namespace}":                 "may choose only its folder",
		"localPath=/a,storageNode=${pvc.name}":                  "may choose only its folder",
		"localPath=/a,storageNode=n,nfs=nfs://${pvc.name}/":     "may choose only its folder",
		"localPath=/a,nfs=host:/":                               "storageNode is missing",
		"localPath=disk":                                        "absolute path",
		"localPath=${pv.name}":                                  "absolute path",
		"localPath=/a/../b":                                     "has a ..",
		"profile=server,endpoint=host,path=../others":           "has a ..",
		inBucket + "prefix=${pvc.metadata.name}":                "parameter prefix or pathTemplate",
		inBucket + "pathTemplate=/":                             "two claims could get the same folder",
		inBucket + "pathTemplate=${pvc.name}":                   "two claims could get the same folder",
		inBucket + "pathTemplate=${pvc.namespace}":              "two claims could get the same folder",
		inBucket + "pathTemplate=${pvc.namespace}-${pvc.name}":  "two claims could get the same folder",
		inBucket + "pathTemplate=${pv.name}/..":                 "has a ..",
		inBucket + "pathTemplate={{ .PVName }}":                 "as in ${pvc.namespace}",
		inBucket + "pathTemplate=${pvc.annotations['keys']}":    "is not allowed here",
		inBucket + "pathTemplate=" + strings.Repeat("a", 1<<20): "is longer than",

		"profile=locked": "needs a Secret",
		"profile=locked,localPath=/a,storageNode=n":                                      "needs a Secret",
		inBucket + name + "keys":                                                         "give both",
		inBucket + name + "${pvc.name}" + namespace + "kube-system":                      "another tenant's Secret",
		inBucket + name + "${pvc.annotations['keys']}" + namespace + "kube-system":       "another tenant's Secret",
		inBucket + name + "keys" + namespace + "${pvc.name}":                             "another tenant's Secret",
		inBucket + name + "${pvc.annotations['other']}" + namespace + "${pvc.namespace}": `lacks the annotation "other"`,
		inBucket + name + "${pvc.annotations['bad']}" + namespace + "${pvc.namespace}":   "no Secret can be called",
	} {
		if _, err := Plan(settings, pairs(class), nil, data); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.100q: got %v, want %q", class, err, want)
		}
	}
}

func TestAFolderInAClasssOptionsIsToldWhereItBelongs(t *testing.T) {
	_, err := Plan(settings, pairs("profile=store,bucket=b"), []string{"only-dir=claims"}, data)
	if err == nil || !strings.Contains(err.Error(), "move it to the parameter prefix") {
		t.Errorf("got %v", err)
	}
}

func TestSecretsAreNamedByTemplatesAndKeptOutOfTheAttributes(t *testing.T) {
	class := inBucket + "@node-publish-secret-name=${pvc.annotations['keys']},@node-publish-secret-namespace=${pvc.namespace}"
	for extra, want := range map[string]string{
		"": "blue/mine blue/mine 3",
		",@provisioner-secret-name=${pvc.namespace}-admin,@provisioner-secret-namespace=vault": "blue/mine vault/blue-admin 3",
	} {
		volume := must(Plan(settings, pairs(class+extra), nil, data))
		if got := fmt.Sprint(volume.PublishSecret, volume.ProvisionerSecret, len(volume.Attributes)); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestTheLongestClaimNameFitsAFileSystem(t *testing.T) {
	long := Claim{Namespace: "blue", Name: strings.Repeat("a", 253), VolumeName: "pvc-" + strings.Repeat("1", 36), Node: "n1"}
	if folder := must(Plan(settings, pairs("localPath=/disk"), nil, long)).Folder; len(folder) > 255 || !strings.HasSuffix(folder, long.VolumeName) {
		t.Errorf("got %s", folder)
	}
}

func TestALocalClaimIsOnTheChosenNodeOrElseOnTheStorageNode(t *testing.T) {
	for class, want := range map[string]string{
		"localPath=/a": "map[localPath:/a/blue/data-pvc-1 requireMountPoint:false storageNode:n1] true false",
		"localPath=/a,storageNode=s,nfs=host:/": "map[localPath:/a/blue/data-pvc-1 nfs:host:/blue/data-pvc-1 " +
			"requireMountPoint:false storageNode:s] false true",
	} {
		volume := must(Plan(settings, pairs(class), nil, data))
		if got := fmt.Sprint(volume.Attributes, volume.IsNodeBound, volume.RequireMountPoint); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	if _, err := Plan(settings, pairs("localPath=/a"), nil, Claim{VolumeName: "pvc-1"}); err == nil || !strings.Contains(err.Error(), "WaitForFirstConsumer") {
		t.Errorf("with no node: got %v", err)
	}
}

func TestAVolumeOwnsOnlyAPathThatEndsWithItsFolder(t *testing.T) {
	for _, volume := range []Volume{
		{Attributes: pairs(inBucket + "prefix="), Folder: ""},
		{Attributes: pairs(inBucket + "prefix=team"), Folder: ""},
		{Attributes: pairs(inBucket + "prefix=team"), Folder: "team/data"},
		{Attributes: pairs(inBucket + "prefix=metadata"), Folder: "data"},
		{Attributes: pairs("localPath=/a/data/.."), Folder: "data"},
	} {
		if place, err := volume.OwnPlace(settings); err == nil {
			t.Errorf("%v owns %q", volume, place.Path)
		}
	}
}

func TestAPlaceContainsOnlyWhatIsBelowItInTheSameStore(t *testing.T) {
	place := func(text string) Place { return must(Volume{Attributes: pairs(text)}.Place(settings)) }
	for _, test := range []struct {
		outer, inner string
		want         bool
	}{
		{inBucket + "prefix=a", inBucket + "prefix=/a/", true},
		{inBucket + "prefix=a", inBucket + "prefix=a/b", true},
		{inBucket + "prefix=", inBucket + "prefix=a", true},
		{inBucket + "prefix=a", inBucket + "prefix=ab", false},
		{inBucket + "prefix=a", "profile=store,bucket=c,prefix=a", false},
		{"profile=blobs,container=$web,prefix=a", "profile=blobs,container=$web,prefix=a/b", true},
		{"profile=blobs,container=$web,prefix=a", "profile=blobs,container=c,prefix=a", false},
		{"profile=server,endpoint=one,path=a", "profile=server,endpoint=two,path=a", false},
		{"profile=dav,endpoint=one,path=a", "profile=dav,endpoint=one,path=/a", true},
		{"profile=dav,endpoint=one/dav,path=é/b", "profile=dav,endpoint=one/dav/%C3%A9/b/c", true},
		{"profile=dav,endpoint=one/dav,path=a", "profile=dav,endpoint=one/alias,path=a", true},
		{"profile=dav,endpoint=one/dav,path=a", "profile=dav,endpoint=one/dav/ab", false},
		{"localPath=/a,storageNode=n1", "localPath=/a/b", true},
		{"localPath=/a,storageNode=n1", "localPath=/a,storageNode=n2", false},
	} {
		if got := place(test.outer).Contains(place(test.inner)); got != test.want {
			t.Errorf("%v: got %v", test, got)
		}
	}
}
