package definitions

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"regkeep/registry"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t testing.TB, path, text string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	must(t, os.WriteFile(path, []byte(text), 0o600))
}

// load reads a directory of the files given as name, text, name, text.
func load(t *testing.T, files ...string) *registry.Declarations {
	t.Helper()
	dir := t.TempDir()
	for pair := range slices.Chunk(files, 2) {
		write(t, filepath.Join(dir, pair[0]), pair[1])
	}
	d := Load(dir)
	for i := range d.Problems {
		d.Problems[i] = strings.ReplaceAll(d.Problems[i], dir+"/", "")
	}
	return d
}

func ids(d *registry.Declarations) string {
	var all []string
	for _, item := range d.Items {
		all = append(all, item.ID)
	}
	return strings.Join(all, " ")
}

var valid = []struct{ name, file, text, body, parts string }{
	{"only what is set", "a.hcl", `service { name = "a", port = 0, tags = [], token = "" }`, `{"Name":"a"}`, ""},
	{"spellings", "a.json", `{"SERVICE": [{"Name": ["a"], "enableTagOverride": true, "Port": 8e1, "meta": null}]}`,
		`{"Name":"a","Port":80,"EnableTagOverride":true}`, ""},
	{"JSON named .hcl", "a.hcl", ` {"service": {"name": "a"}}`, `{"Name":"a"}`, ""},
	{"saved on Windows", "a.hcl", "\ufeffservice {\r\n name = \"a\"\r\n}\r\n", `{"Name":"a"}`, ""},
	{"a file's defaults", "a.hcl", `service { name = "a", kind = "typical", weights { warning = 0 } }`,
		`{"Name":"a","Weights":{"Passing":1,"Warning":0}}`, ""},
	{"labelled blocks", "a.hcl", `service { name = "a", tagged_addresses "lan" { port = 1 }, tagged_addresses "wan" { port = 0x10 } }`,
		`{"Name":"a","TaggedAddresses":{"lan":{"Port":1},"wan":{"Port":16}}}`, ""},
	{"opaque config", "a.hcl", `service { name = "a", proxy { config { A_b = ["x"], n = 9007199254740993, o { p = 1.5 }, r { i = 1 }, r { i = 2 } } } }`,
		`{"Name":"a","Proxy":{"Config":{"A_b":["x"],"n":9007199254740993,"o":{"p":1.5},"r":[{"i":1},{"i":2}]}}}`, ""},
	{"later fields", "a.hcl", `service { name = "a", namespace = "n", partition = "p", locality { region = "r", zone = "z" }, ports = [{ name = "h", port = 1, default = true }] }`,
		`{"Name":"a","Namespace":"n","Partition":"p","Ports":[{"Name":"h","Port":1,"Default":true}],"Locality":{"Region":"r","Zone":"z"}}`, ""},
	{"check after checks", "a.hcl", `service { name = "a", check { ttl = "60s" }, checks = [{ id = "c", ttl = "1s", service_id = "b" }] }`,
		`{"Name":"a","Checks":[{"CheckID":"c","TTL":"1s","OutputMaxSize":4096},{"TTL":"1m0s","OutputMaxSize":4096}]}`, "check c,check service:a:2"},
	{"default sidecar", "a.hcl", `service { id = "i", name = "a", connect { sidecar_service {} } }`,
		`{"ID":"i","Name":"a","Connect":{"SidecarService":{}}}`, "service i-sidecar-proxy,check service:i-sidecar-proxy:1,check service:i-sidecar-proxy:2"},
	{"docker check", "a.json", `{"check": {"id": "c", "DockerContainerID": "d", "shell": "s", "args": ["x"], "interval": "1s"}}`,
		`{"ID":"c","Name":"c","ScriptArgs":["x"],"DockerContainerID":"d","Shell":"s","Interval":"1s","OutputMaxSize":4096}`, ""},
	{"any address", "a.hcl", `service { name = "a", address = "0.0.0.0", connect { sidecar_service { address = "::" } } }`,
		`{"Name":"a","Connect":{"SidecarService":{}}}`, "service a-sidecar-proxy,check service:a-sidecar-proxy:1,check service:a-sidecar-proxy:2"},
	{"URL in a name, and unknown status", "a.hcl", `check { name = "is http://x up", ttl = "1s", status = "unknown" }`,
		`{"ID":"is http:__x up","Name":"is http://x up","TTL":"1s","OutputMaxSize":4096}`, ""},
	{"OS service check", "a.hcl", `check { name = "c", os_service = "o", interval = "1s", output_max_size = 1 }`,
		`{"ID":"c","Name":"c","OSService":"o","Interval":"1s","OutputMaxSize":1}`, ""},
}

func TestValidFiles(t *testing.T) {
	for _, tc := range valid {
		t.Run(tc.name, func(t *testing.T) {
			d := load(t, tc.file, tc.text)
			if len(d.Items) != 1 || d.Problems != nil {
				t.Fatalf("got %d items and %q", len(d.Items), d.Problems)
			}
			var parts []string
			for _, part := range d.Items[0].Parts {
				parts = append(parts, part.String())
			}
			if diff := cmp.Diff([]string{tc.body, tc.parts}, []string{string(d.Items[0].Body), strings.Join(parts, ",")}); diff != "" {
				t.Error(diff)
			}
		})
	}
}

var broken = []struct{ file, text, problem string }{
	{"a.hcl", "", ":1: the file is empty"},
	{"a.hcl", "# a heading\n", ":1: the file is empty"},
	{"a.json", " \n", ":1: the file is empty"},
	{"a.hcl", "service { name = \"a\" }\nservice =\n", ":2: the file ends"},
	{"a.json", "{\n\"service\": {\n", ":2: the file ends"},
	{"a.json", "{\n\"token\": SECRET}", ":2: not valid JSON"},
	{"a.json", "{}\n{}", ":2: not valid JSON"},
	{"a.json", "[]", ":1: the file must hold one object"},
	{"a.json", "{\n\"service\": {\"name\": \"\xe9\"}}", ":2: this is not UTF-8"},
	{"a.json", "{\"service\": {\"name\": \"a\"},\n\"service\": {\"name\": \"b\"}}", `:2: "service" is set twice`},
	{"a.json", `{"services": [null]}`, `:1: "services" must not hold null`},
	{"a.hcl", "services = [{\n\n token = SECRET }]", ":3: not valid HCL: expected a value"},
	{"a.hcl", "check {\n header { \"SECRET\" } }", ":2: not valid HCL"},
	{"a.hcl", "check {\n token = \"SECRET\\777\" }", ":2: not valid HCL"},
	{"a.hcl", "service {\n name = \"\\xff\" }", ":2: not valid HCL"},
	{"a.hcl", "service {\n port = 99999999999999999999 }", ":2: not valid HCL: a number"},
	{"a.hcl", "service { name = \"a\"\n Token = \"SECRET\" }", ":2: an inline token"},
	{"a.hcl", "service { name = \"a\", connect { sidecar_service { check {\n token = \"SECRET\" } } } }", ":2: an inline token"},
	{"a.hcl", "check { header {\n Authorization = \"SECRET\" } }", `:2: a value in "header" must be a list`},
	{"a.hcl", "check {\n ttl = \"SECRET\" }", `:2: "ttl" must be a duration`},
	{"a.hcl", "service {\n port = \"80\" }", `:2: "port" must be a number`},
	{"a.hcl", "service {\n port = 80.5 }", `:2: "port" must be a whole number`},
	{"a.hcl", "service { name = \"a\"\n Name = \"b\" }", `:2: "Name" is set twice`},
	{"a.hcl", "service {\n prot = 80 }", `:2: unknown key "prot" in "service"`},
	{"a.hcl", `service "web" { port = 80 }`, "block's label"},
	{"a.hcl", `check { script = "SECRET" }`, "write the command as args"},
	{"a.hcl", "service { name = \"a\" }\nacl { tokens { agent = \"SECRET\" } }", `:2: "acl" is not service`},
	{"a.json", `{"Name": "a"}`, "outside a definition"},
	{"a.hcl", "\nservice { port = 1 }", ":2: this service has no name"},
	{"a.hcl", `service { name = "a", kind = "connect_proxy" }`, ":1: this service's kind is none of connect-proxy"},
	{"a.json", `{"service": {"name": "a", "kind": "inference-gateway"}}`, ":1: this service's kind is none of"},
	{"a.hcl", `check { ttl = "1s" }`, "neither name nor id"},
	{"a.hcl", `check { name = "c", http = "SECRET" }`, "needs an interval"},
	{"a.hcl", `check { name = "c" }`, "nothing to check"},
	{"a.hcl", `check { name = "c", ttl = "1s", status = "up" }`, "status must be"},
	{"a.hcl", `service { name = "a", connect { sidecar_service { id = "s" } } }`, "remove its id"},
	{"a.hcl", `service { name = "a", id = "x/../b" }`, `redirect requests for service "x/../b"`},
	{"a.hcl", "service { name = \"a\"\n check { id = \"http://x\", ttl = \"1s\" } }", `:2: the agent would refuse or redirect requests for check "http://x", so it could never be removed; write id = "http:__x"`},
	{"a.json", `{"service": {"name": "a", "id": "a\nb"}}`, `write id = "a_b"`},
	{"a.hcl", `service { name = "` + strings.Repeat("a", maxID+1) + `" }`, "give it a shorter id"},
	{"a.hcl", "service { name = \"a\" }\nservice { name = \"a\" }", `:2: duplicate ID: service "a" is also declared at a.hcl:1`},
	{"a.hcl", "a = " + strings.Repeat("[", 40) + strings.Repeat("]", 40), "nested deeper"},
	{"a.hcl", strings.Repeat("a ", 40) + "{}", "nested deeper"},
	{"a.json", strings.Repeat(`{"a":`, 40) + "1" + strings.Repeat("}", 40), "nested deeper"},
}

func TestBrokenFiles(t *testing.T) {
	for _, tc := range broken {
		d := load(t, tc.file, tc.text, "z.hcl", `service { name = "z" }`)
		all := strings.Join(d.Problems, "\n")
		if !strings.HasPrefix(all, tc.file+":") || !strings.Contains(all, tc.problem) || strings.Contains(all, "SECRET") {
			t.Errorf("%q: the problems are %q, want %q and no secret", tc.text, all, tc.problem)
		}
		if ids(d) != "z" || !cmp.Equal(d.Broken, map[string]string{tc.file: tc.text}) {
			t.Errorf("%q: the items are %q and the broken files %q", tc.text, ids(d), d.Broken)
		}
	}
}

func TestEveryCutOfADefinitionIsBroken(t *testing.T) {
	for name, text := range map[string]string{
		"a.hcl":  "# web\nservice = {\n name = \"a\" /* x */\n tags = [\"b\"]\n check { ttl = \"1s\", notes = <<E\nx\nE\n }\n}",
		"a.json": `{"service": {"name": "a", "tags": ["b"], "port": 80}}`,
	} {
		for end := range len(text) + 1 {
			f := file{name: name, text: text[:end]}
			f.parse()
			if (f.faults == nil) != (end == len(text)) {
				t.Errorf("%q has the faults %v", f.text, f.faults)
			}
		}
	}
}

func TestDuplicatesBreakBothFiles(t *testing.T) {
	d := load(t,
		"a.hcl", "service { name = \"other\" }\nservice { name = \"web\", connect { sidecar_service {} } }",
		"b.json", `{"service": {"name": "Web-Sidecar-Proxy"}}`,
		"c.hcl", `check { name = "web", ttl = "1s" }`, // checks have IDs of their own
	)
	want := []string{
		`a.hcl:2: duplicate ID: service "web-sidecar-proxy" is also declared at b.json:1 as "Web-Sidecar-Proxy", which is the same to the catalog; give one of them another id`,
		`b.json:1: duplicate ID: service "Web-Sidecar-Proxy" is also declared at a.hcl:2 as "web-sidecar-proxy", which is the same to the catalog; give one of them another id`,
	}
	if diff := cmp.Diff(want, d.Problems); diff != "" || ids(d) != "web" || len(d.Broken) != 2 {
		t.Errorf("items %q, %d broken files\n%s", ids(d), len(d.Broken), diff)
	}
}

func TestWhichFilesCount(t *testing.T) {
	d := load(t, "a.hcl", `check { name = "a", ttl = "1s" }`, "B.JSON", `{"services": [{"name": "z"}, {"name": "y"}]}`, "none.hcl", "services = []",
		".#a.hcl", "x", "a.hcl~", "x", "a.hcl.swp", "x", "README", "x", "sub/c.hcl", "x", "dir.hcl/d.hcl", "x")
	if ids(d) != "y z a" || d.Problems != nil {
		t.Errorf("got %q and %q", ids(d), d.Problems)
	}
}

func TestUnreadablePaths(t *testing.T) {
	dir := t.TempDir()
	must(t, os.Symlink("nowhere", filepath.Join(dir, "link.hcl")))
	must(t, syscall.Mkfifo(filepath.Join(dir, "pipe.hcl"), 0o600))
	write(t, filepath.Join(dir, "big.hcl"), "services = []"+strings.Repeat(" ", maxFileSize))
	if d := Load(dir); d.Unreadable || !cmp.Equal(d.Broken, map[string]string{"link.hcl": "", "pipe.hcl": "", "big.hcl": ""}) {
		t.Errorf("got %q", d.Problems)
	}
	for _, name := range []string{"missing", "pipe.hcl", "big.hcl"} {
		if d := Load(filepath.Join(dir, name)); !d.Unreadable || len(d.Problems) != 1 {
			t.Errorf("%s as the directory: got %+v", name, d)
		}
	}
}

func TestLimits(t *testing.T) {
	for _, name := range []string{"a.hcl", "a.json"} {
		if d := load(t, name, strings.Repeat("[", maxFileSize)); !strings.Contains(fmt.Sprint(d.Problems), "nested deeper") {
			t.Errorf("%s: got %q", name, d.Problems)
		}
	}
	if d := load(t, "a.hcl", strings.Repeat("x = 1\n", 1000)); len(d.Problems) != maxFaults {
		t.Errorf("got %d problems for one file", len(d.Problems))
	}
	for limit, tc := range map[string]struct{ files, size int }{"5000 definition files": {maxFiles + 1, 0}, "32 MiB": {33, maxFileSize}} {
		dir, source := t.TempDir(), filepath.Join(t.TempDir(), "source")
		write(t, source, strings.Repeat(" ", tc.size))
		for i := range tc.files {
			must(t, os.Link(source, filepath.Join(dir, fmt.Sprint(i, ".hcl"))))
		}
		if d := Load(dir); !d.Unreadable || !strings.Contains(d.Problems[0], limit) {
			t.Errorf("past %s: got %q", limit, d.Problems[0])
		}
	}
}

func TestCountsAreLimited(t *testing.T) {
	services := func(prefix string, count int) string {
		var list []string
		for i := range count {
			list = append(list, fmt.Sprintf(`{"name":"%s%d"}`, prefix, i))
		}
		return `{"services":[` + strings.Join(list, ",") + `]}`
	}
	for _, text := range []string{
		services("a", maxBlocks), `{"service":{"tags":[` + strings.Repeat(`"",`, maxValues) + `""]}}`,
		strings.Repeat("check{}\n", maxBlocks+1), "x = [" + strings.Repeat("1,", maxValues) + "]",
	} {
		if d := load(t, "a.hcl", text); len(d.Problems) != 1 || !strings.Contains(d.Problems[0], "split the file") {
			t.Errorf("%.30q: got %q", text, d.Problems)
		}
	}
	d := load(t, "a.json", services("a", 20_000), "b.json", services("b", 20_000), "c.json", services("c", 20_000))
	if !d.Unreadable || !strings.Contains(d.Problems[0], "50000 services and checks") {
		t.Errorf("got %d items and %q", len(d.Items), d.Problems)
	}
}

func TestRetyped(t *testing.T) {
	old := load(t, "a.hcl", `service { name = "a", checks = [{ ttl = "1s" }, { ttl = "1s" }], connect { sidecar_service {} } }`)
	next := load(t, "a.hcl", `service { name = "a", checks = [{ ttl = "2s" }, { alias_node = "n" }, { alias_node = "n" }]
		connect { sidecar_service { checks = [{ ttl = "1s" }, { alias_service = "a" }] } } }`)
	want := []registry.Key{registry.CheckKey("service:a-sidecar-proxy:1"), registry.CheckKey("service:a:2")}
	if diff := cmp.Diff(want, Retyped(old.Items[0], next.Items[0])); diff != "" {
		t.Error(diff)
	}
	if got := Retyped(registry.Declaration{}, next.Items[0]); got != nil {
		t.Errorf("a new declaration retypes %v", got)
	}
}

func FuzzParse(f *testing.F) {
	for _, tc := range valid {
		f.Add(tc.text, tc.file == "a.json")
	}
	for _, tc := range broken {
		f.Add(tc.text, tc.file == "a.json")
	}
	f.Fuzz(func(t *testing.T, text string, isJSON bool) {
		first := file{name: "a.hcl", text: text}
		if isJSON {
			first.name = "a.json"
		}
		first.parse()
		for _, fault := range first.faults {
			if fault.line < 1 || fault.line > strings.Count(text, "\n")+2 || strings.Contains(fault.message, "\n") {
				t.Errorf("a fault at line %d: %q", fault.line, fault.message)
			}
		}
		if first.faults != nil {
			return
		}
		// A request is a definition too, and must mean itself.
		for _, item := range first.items {
			again := file{name: "a.json", text: fmt.Sprintf(`{%q: %s}`, item.Kind, item.Body)}
			again.parse()
			if again.faults != nil && strings.Contains(again.faults[0].message, "nested deeper") {
				continue // lists in place of blocks add levels
			}
			if again.faults != nil || again.items[0].Key != item.Key || !bytes.Equal(again.items[0].Body, item.Body) {
				t.Errorf("%s reads back as %+v with %v", item.Body, again.items, again.faults)
			}
		}
	})
}

// The intent log keeps only the body of a declaration's earlier versions.
func TestRetypedFindsASidecarsDefaultChecksInTheBody(t *testing.T) {
	declared := func(sidecar string) registry.Declaration {
		body := `{"Name":"web","Connect":{"SidecarService":` + sidecar + `}}`
		return registry.Declaration{Key: registry.ServiceKey("web"), Body: []byte(body)}
	}
	next := declared(`{"Checks":[{"TCP":"localhost:1"},{"TTL":"1m"}]}`)
	want := []registry.Key{registry.CheckKey("service:web-sidecar-proxy:2")}
	if diff := cmp.Diff(want, Retyped(declared(`{}`), next)); diff != "" {
		t.Error(diff)
	}
	if got := Retyped(declared(`null`), next); got != nil {
		t.Errorf("a new sidecar retypes %v", got)
	}
}
