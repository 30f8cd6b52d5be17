package terraform

import (
	"strings"
	"testing"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"regkeep/agent/setup/model"
)

func TestTextStaysText(t *testing.T) {
	texts := []string{
		`"${file("/etc/passwd")}" %{if true}x%{endif} \n` + "\n", "$${a} %%{b}\n", "a\n  END\nb = 1\n", "no break ${a}",
	}
	m := &model.Model{Notes: []string{"a note\nresource \"x\" \"y\" {}"}}
	for _, text := range texts {
		m.ConsulPolicies = append(m.ConsulPolicies, model.ConsulPolicy{Name: text, Description: text, Rules: text})
	}
	printed, err := Print(m)
	if err != nil {
		t.Fatal(err)
	}
	file, problems := hclsyntax.ParseConfig(printed, "main.tf", hcl.InitialPos)
	blocks := file.Body.(*hclsyntax.Body).Blocks
	if problems.HasErrors() || len(blocks) != 1+len(texts) {
		t.Fatalf("%v:\n%s", problems, printed)
	}
	for i, text := range texts {
		for _, name := range []string{"name", "description", "rules"} {
			value, problems := blocks[1+i].Body.Attributes[name].Expr.Value(nil)
			if problems.HasErrors() || value.AsString() != text {
				t.Errorf("the %s %q became %#v: %v", name, text, value, problems)
			}
		}
	}
}

func TestEachNameHasALabelOfItsOwn(t *testing.T) {
	names := map[string]string{}
	for _, name := range []string{"a/b", "a_b", "a.b", "a-b", "A-b", "1a", "/1a", "-a"} {
		got := label(name)
		if other, taken := names[got]; taken || !hclsyntax.ValidIdentifier(got) {
			t.Errorf("%q has the label %q, as %q has", name, got, other)
		}
		names[got] = name
	}
}

func TestAMethodIsNeverLeftOutForWantOfItsIssuer(t *testing.T) {
	for flag, m := range map[string]*model.Model{
		"-jwks-url":        {AuthMounts: []model.AuthMount{{Mount: "jwt", Type: model.JWT}}},
		"-kubernetes-host": {ConsulMethods: []model.ConsulMethod{{Name: "pods", Type: model.Kubernetes}}},
	} {
		if printed, err := Print(m); err == nil || !strings.Contains(err.Error(), flag) {
			t.Errorf("got %v, and:\n%s", err, printed)
		}
	}
}
